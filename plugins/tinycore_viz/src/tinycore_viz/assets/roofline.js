// Each kernel's speed against its operations per byte, under what the memory and the cores allow.

import { figure, html, note, showTip, svg, time } from "./dom.js";
import * as state from "./state.js";
import { giga, lineOf, trace } from "./trace.js";

const WIDTH = 460, HEIGHT = 270, LEFT = 46, BOTTOM = 34, MARGIN = 14;

function axis(values, first, last) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.5)), high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  const place = (value) => first + ((Math.log10(value) - low) / (high - low)) * (last - first);
  const ticks = Array.from({ length: high - low + 1 }, (_, i) => Number(`1e${low + i}`));
  return { place, ticks, low: 10 ** low, high: 10 ** high };
}

export function roofline(kernels, chosen) {
  const device = chosen?.device, isPlotted = (k) => k.device === device && k.flops > 0 && k.bytes > 0 && k.seconds > 0;
  const all = trace.kernels.filter(isPlotted), title = html("h2", {}, `Roofline of ${device ?? "nothing"}`);
  if (!all.length) return [title, note("No kernel did float arithmetic.")];
  const best = (what) => Math.max(...trace.kernels.map((k) => (k.device === device ? giga(k[what], k.seconds) : 0)));
  const limit = (key, what) => (state.number(key) > 0 ? state.number(key) : best(what));
  const gflops = limit("gflops", "flops"), bandwidth = limit("gbs", "bytes"), ridge = gflops / bandwidth;
  const x = axis([ridge, ...all.map((k) => k.flops / k.bytes)], LEFT, WIDTH - MARGIN);
  const y = axis([gflops, ...all.map((k) => giga(k.flops, k.seconds))], HEIGHT - BOTTOM, MARGIN);
  const foot = Math.max(x.low, y.low / bandwidth);
  const roof = [[foot, y.low], [foot, foot * bandwidth], [ridge, gflops], [x.high, gflops], [x.high, y.low]];
  const corners = roof.map(([a, b]) => `${x.place(a)},${y.place(b)}`);
  const dots = kernels.filter(isPlotted).sort((a, b) => (a === chosen) - (b === chosen) || b.seconds - a.seconds);
  const field = (key, value, unit) => html("label", {}, html("input", {
    type: "number", min: 0, step: "any", placeholder: figure(value), value: state.text(key),
    onchange: ({ target }) => setTimeout(() => state.change({ [key]: target.value })),
  }), ` ${unit} `);
  return [
    title,
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Roofline plot" },
      x.ticks.map((tick) => [
        svg("path.grid", { d: `M${x.place(tick)},${MARGIN}V${HEIGHT - BOTTOM}` }),
        svg("text", { x: x.place(tick), y: HEIGHT - BOTTOM + 14, "text-anchor": "middle" }, `${tick}`)]),
      y.ticks.map((tick) => [
        svg("path.grid", { d: `M${LEFT},${y.place(tick)}H${WIDTH - MARGIN}` }),
        svg("text", { x: LEFT - 6, y: y.place(tick) + 3, "text-anchor": "end" }, `${tick}`)]),
      svg("text", { x: WIDTH - MARGIN, y: HEIGHT - 4, "text-anchor": "end" }, "operations per byte"),
      svg("text", { x: LEFT + 6, y: MARGIN + 13 }, "GFLOPS"),
      svg("polygon.roof", { points: corners.join(" "), style: { stroke: "none" } }),
      svg("polyline.roof", { points: corners.slice(1, -1).join(" "), style: { fill: "none" } }),
      dots.map((kernel) => svg(kernel === chosen ? "circle.chosen" : "circle", {
        cx: x.place(kernel.flops / kernel.bytes),
        cy: y.place(giga(kernel.flops, kernel.seconds)),
        r: 3.5 + 16 * Math.sqrt(kernel.seconds / trace.busy),
        fill: kernel.color,
        onclick: () => state.change({ unit: kernel.id }),
        onpointermove: (pointer) => showTip(pointer, html("b", {}, kernel.name), ` ${time(kernel.seconds)}`, html("div.mono", {}, lineOf(kernel.sites))),
        onpointerleave: (pointer) => showTip(pointer),
      }))),
    html("div.actions", {}, field("gflops", gflops, "GFLOPS"), field("gbs", bandwidth, "GB/s")),
    note("The roof is this trace's best, or the limits that you enter."),
  ];
}
