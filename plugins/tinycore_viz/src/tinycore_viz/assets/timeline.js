// The timeline: moving in it, the chosen event, and who holds memory.

import { button, byId, clamp, count, fill, html, note, showTip, size, time } from "./dom.js";
import { GUTTER, makeLanes, paint, search } from "./lanes.js";
import * as state from "./state.js";
import { ask, events, figures, isFound, lineOf, openUnit, rates, siteCard, swatch, trace } from "./trace.js";

const SHORTEST = 2e-7, MOST_HOLDERS = 200;
const canvas = byId("lanes").firstChild;
let lanes, query = "", isPainting = false, shownHolders;

const whole = () => (trace.seconds || 1) * 1.01;
const duration = (event) => events.end[event] - events.start[event];
const itemOf = (event) => trace.items[events.item[event]];
const laneOf = (event) => lanes.find(({ all }) => all && all[0] <= event && event <= all.at(-1));

function view() {
  const from = clamp(state.number("from", 0), 0, whole());
  const chosen = state.number("event");
  const device = Object.hasOwn(trace.memory, state.text("device")) ? state.text("device") : Object.keys(trace.memory)[0];
  return {
    from,
    to: clamp(state.number("to", whole()), from + SHORTEST, whole() + SHORTEST),
    chosen: chosen in events.start ? chosen : null,
    cursor: device && { device, at: state.number("at", trace.memory[device].peak_time) },
  };
}

function repaint() {
  if (isPainting) return;
  isPainting = true;
  requestAnimationFrame(() => {
    isPainting = false;
    if (canvas.clientWidth) paint(canvas, lanes, view());
  });
}

function range(from, length) {
  length = clamp(length, SHORTEST, whole());
  from = clamp(from, 0, whole() - length);
  return { from: from.toFixed(9), to: (from + length).toFixed(9) };
}

export const around = (event, margin = 0.05) =>
  range(events.start[event] - margin * duration(event), (1 + 2 * margin) * duration(event));

/** Zoom about a share of the width, and pan by another. */
function move(factor, about, shift = 0) {
  const { from, to } = view(), length = clamp((to - from) * factor, SHORTEST, whole());
  state.remember(range(from + (to - from) * (about + shift) - length * about, length));
  repaint();
}

function nearest(numbers, at) {
  const i = search(0, numbers.length, (k) => events.start[numbers[k]] > at);
  const distance = (event) => Math.max(events.start[event] - at, at - events.end[event], 0);
  const [event] = [numbers[i - 1], numbers[i]].filter((x) => x !== undefined).sort((a, b) => distance(a) - distance(b));
  return { event, distance: event === undefined ? Infinity : distance(event) };
}

const shareAt = (x) => x / (canvas.clientWidth - GUTTER);

function under({ offsetX, offsetY }) {
  const { from, to } = view(), at = from + (to - from) * shareAt(offsetX - GUTTER);
  const lane = offsetX >= GUTTER && lanes.find(({ top, height }) => top <= offsetY && offsetY < top + height);
  if (!lane || lane.curve) return { lane, at, event: null };
  const { event, distance } = nearest(lane.all, at);
  return { lane, at, event: distance <= (to - from) * shareAt(3) ? event : null };
}

function hover(pointer) {
  const { lane, at, event } = under(pointer);
  if (lane?.curve) {
    const { times, totals } = lane.curve;
    return showTip(pointer, `${size(totals[search(0, times.length, (k) => times[k] > at) - 1] ?? 0)}. Click for who holds it.`);
  }
  showTip(pointer, event !== null && [
    html("b", {}, itemOf(event).name), ` ${time(duration(event))}`, html("div.mono", {}, lineOf(itemOf(event).sites)),
  ]);
}

export function start() {
  lanes = makeLanes();
  let travelled = 0, lastX = null;
  new ResizeObserver(repaint).observe(canvas);
  matchMedia("(prefers-color-scheme: light)").addEventListener("change", repaint);
  canvas.addEventListener("wheel", (wheel) => {
    if (wheel.offsetX < GUTTER) return; // scrolls the lanes
    wheel.preventDefault();
    const isSideways = Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY);
    if (isSideways) move(1, 0, shareAt(wheel.deltaX));
    else move(Math.exp(wheel.deltaY * (wheel.ctrlKey ? 0.01 : 0.003)), shareAt(wheel.offsetX - GUTTER));
  }, { passive: false });
  canvas.onpointerdown = (pointer) => {
    canvas.setPointerCapture(pointer.pointerId);
    [travelled, lastX] = [0, pointer.clientX];
    showTip(pointer);
  };
  canvas.onlostpointercapture = () => (lastX = null);
  canvas.onpointerleave = (pointer) => showTip(pointer);
  canvas.onpointermove = (pointer) => {
    if (lastX === null) return hover(pointer);
    move(1, 0, shareAt(lastX - pointer.clientX));
    travelled += Math.abs(lastX - pointer.clientX);
    lastX = pointer.clientX;
  };
  canvas.onclick = (pointer) => {
    const { lane, at, event } = under(pointer);
    if (travelled < 4) state.change(lane?.curve ? { device: lane.group, at } : { event });
  };
  canvas.ondblclick = keys.f;
}

function choose(event) {
  if (event === undefined) return;
  const { from, to } = view(), isInView = events.end[event] >= from && events.start[event] <= to;
  state.change({ event, ...(isInView ? {} : range(events.start[event] - (to - from) / 2, to - from)) });
}

function step(along, across) {
  const { chosen, from } = view(), rows = lanes.filter((lane) => lane.found?.length);
  if (chosen === null || !rows.includes(laneOf(chosen))) {
    const lane = rows.find(({ name }) => name === "compute") ?? rows[0];
    return lane && choose(nearest(lane.found, from).event);
  }
  const { found } = rows[clamp(rows.indexOf(laneOf(chosen)) + across, 0, rows.length - 1)];
  if (across) return choose(nearest(found, events.start[chosen] + duration(chosen) / 2).event);
  choose(found[search(0, found.length, (k) => found[k] >= chosen + (along > 0)) - (along < 0)]);
}

/** Mostly the steady state of a model: the last run of the list that took most time. */
function showLastList() {
  const [busiest] = trace.items.filter((item) => item.kind === "list").sort((a, b) => b.seconds - a.seconds);
  const event = events.item.lastIndexOf(trace.items.indexOf(busiest));
  if (event >= 0) state.change({ event, ...around(event) });
}

export const keys = {
  w: () => move(0.6, 0.5),
  s: () => move(1 / 0.6, 0.5),
  a: () => move(1, 0, -0.2),
  d: () => move(1, 0, 0.2),
  0: () => state.change({ from: null, to: null }),
  f: () => view().chosen !== null && state.change(around(view().chosen)),
  l: showLastList,
  p: () => state.change({ at: null }),
  arrowleft: () => step(-1, 0),
  arrowright: () => step(1, 0),
  arrowup: () => step(0, -1),
  arrowdown: () => step(0, 1),
  enter: () => itemOf(view().chosen)?.unit != null && openUnit(itemOf(view().chosen).unit),
};

function describe(event) {
  const jumps = [button("Last run of the busiest list", keys.l), button("Everything", keys[0])];
  if (event === null) {
    return [html("h2", {}, "Event"), note("Click an event. Scroll to zoom, drag to pan, and press ? for the keys."), html("div.actions", {}, jumps)];
  }
  const item = itemOf(event), sites = item.sites.length ? item.sites : trace.units[item.unit]?.sites ?? [];
  return [
    html("h3", {}, swatch(item.color), item.name),
    figures([
      ["duration", time(duration(event))],
      ...rates(events.flops[event], events.bytes[event], duration(event)),
      events.bytes[event] > 0 && ["moved", size(events.bytes[event])],
      item.calls > 1 && [`mean of ${count(item.calls)}`, time(item.seconds / item.calls)],
    ]),
    html("div.actions", {},
      item.unit !== null && button("Rewrites", keys.enter),
      item.kind === "kernel" && button("In the table", () => state.change({ view: "kernels", unit: item.unit })),
      button("Zoom to it", keys.f), jumps),
    sites.map((site, i) => siteCard(site, i ? ", fused in" : "")),
  ];
}

async function showHolders(cursor) {
  const wanted = JSON.stringify(cursor);
  if (!cursor || wanted === shownHolders) return;
  shownHolders = wanted;
  const rows = await ask("holders", cursor), total = rows.reduce((sum, row) => sum + row.bytes, 0);
  if (wanted !== shownHolders) return;
  const isPeak = cursor.at === trace.memory[cursor.device].peak_time;
  fill(byId("holders"),
    html("h3", {}, `${size(total)} on ${cursor.device} `, html("span.faint", {}, isPeak ? "at the peak" : `at ${time(cursor.at)}`)),
    html("table", {},
      html("thead", {}, html("tr", {}, ["th", "th", "th.left", "th.left"].map((tag, i) => html(tag, {}, ["Bytes", "Buffers", "Holder", "Made by"][i])))),
      html("tbody", {}, rows.slice(0, MOST_HOLDERS).map((row) => html("tr", {},
        html("td.share", { style: { "--share": `${(100 * row.bytes) / total}%` } }, size(row.bytes)),
        html("td", {}, count(row.count)),
        html("td.left.mono", {}, row.what),
        html("td.left.rest.mono", {}, lineOf([row.site])))))),
    rows.length > MOST_HOLDERS && note(`And ${count(rows.length - MOST_HOLDERS)} smaller holders.`));
}

export async function render() {
  if (query !== state.text("q")) {
    query = state.text("q");
    const found = trace.items.map(isFound);
    for (const lane of lanes) lane.found = query ? lane.all?.filter((event) => found[events.item[event]]) : lane.all;
  }
  paint(canvas, lanes, view());
  fill(byId("event"), describe(view().chosen));
  await showHolders(view().cursor);
}
