// The trace, as the server sends it, and what every view says of a kernel.

import { figure, html } from "./dom.js";
import * as state from "./state.js";

async function get(path, query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value !== null);
  const response = await fetch(`${path}?${new URLSearchParams(pairs)}`);
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

export const ask = async (path, query) => (await get(path, query)).json();
export const trace = {};
/** Columns, sorted by lane and then by start. */
export const events = {};

export async function load() {
  const [overview, bytes] = await Promise.all([ask("overview"), get("events").then((x) => x.arrayBuffer())]);
  Object.assign(trace, overview);
  const length = bytes.byteLength / 40;
  ["start", "end", "flops", "bytes"].forEach((name, i) => (events[name] = new Float64Array(bytes, 8 * i * length, length)));
  ["lane", "item"].forEach((name, i) => (events[name] = new Uint32Array(bytes, (32 + 4 * i) * length, length)));
  trace.kernels = Object.values(trace.units).filter((unit) => unit.kind === "kernel");
  trace.kernels.sort((a, b) => b.seconds - a.seconds);
  trace.busy = trace.kernels.reduce((sum, kernel) => sum + kernel.seconds, 0);
  // Steps of the golden angle give the kernels that matter most the most distinct hues.
  trace.kernels.forEach((kernel, rank) => (kernel.color = `oklch(0.76 0.115 ${(255 + 137.5 * rank) % 360})`));
  for (const unit of Object.values(trace.units)) {
    unit.items = [];
    unit.words = [unit.name, unit.device, ...unit.rules.map((id) => trace.rules[id]?.name)].join("\n").toLowerCase();
  }
  const colors = { copy: "#e3b778", list: "#8b9bbd", pass: "#a7b1c6", compile: "#b7a4e3" };
  for (const item of trace.items) {
    const unit = trace.units[item.unit];
    item.color = unit?.color ?? colors[item.kind];
    const frames = item.sites.flatMap((site) => trace.sites[site] ?? []);
    item.words = [item.name, ...frames.map((x) => `${place(x)} ${x[2]} ${x[3]}`)].join("\n").toLowerCase();
    if (item.kind !== "kernel") continue;
    unit.items.push(item);
    unit.words += `\n${item.words}`;
  }
}

export function isFound(thing) {
  return state.text("q").toLowerCase().split(/\s+/).every((word) => thing.words.includes(word));
}

export const place = ([file, line]) => `${file.split(/[\\/]/).pop()}:${line}`;
export const giga = (amount, seconds) => (seconds > 0 ? amount / seconds / 1e9 : 0);
export const swatch = (color) => html("span.swatch", { style: { background: color ?? "var(--edge)" } });

export function lineOf(sites) {
  const frame = sites.map((site) => trace.sites[site]?.[0]).find(Boolean);
  return frame ? [html("span.faint", {}, `${place(frame)} `), frame[3]] : [];
}

export function siteCard(site, remark = "") {
  const [own, ...callers] = trace.sites[site] ?? [];
  return own && html("div.site", {},
    html("div.mono", { title: own[3] }, own[3]),
    html("div.faint", { title: own[0] }, `${place(own)} in ${own[2]}${remark}`),
    callers.map((x) => html("div.faint", { title: x[0] }, `↳ from ${place(x)}  ${x[3]}`)));
}

export const rates = (flops, bytes, seconds) => [
  flops > 0 && ["GFLOPS", figure(giga(flops, seconds))],
  bytes > 0 && ["GB/s", figure(giga(bytes, seconds))],
];

export const figures = (pairs) => html("div.figures", {},
  pairs.filter(Boolean).map(([name, value]) => html("div", {}, html("b", {}, value), html("span", {}, name))));

export const openUnit = (unit, pass = null) =>
  state.change({ view: "rewrites", unit, pass, match: null, focus: null });
