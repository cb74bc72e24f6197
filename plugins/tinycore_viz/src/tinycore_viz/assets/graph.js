// Draws a graph that the server has laid out, with zoom and pan.

import { clamp, svg } from "./dom.js";

const MARGIN = 28, SMALLEST_READABLE = 0.7;
const FAMILIES = {
  memory: ["PARAM", "LOAD", "STORE", "SCRATCH", "SHARED", "PREFETCH", "FETCH", "AFTER", "CONTIGUOUS"],
  loop: ["RANGE", "END", "FOLD", "REDUCE", "SCAN", "CARRY", "UPDATE", "RESULT", "RUNNING"],
};

function box({ id, x, y, width, height, op, dtype, operands, title, mark, tag, cut }, light, refocus) {
  const family = Object.keys(FAMILIES).find((name) => FAMILIES[name].includes(op)) ?? "";
  return svg(`g.node.${family}.${mark}.${tag}.${cut ? "cut" : ""}`, {
    transform: `translate(${x} ${y})`,
    onpointerenter: () => light(id),
    onpointerleave: () => light(null),
    onclick: () => cut && refocus(id),
  },
  svg("title", {}, title + (cut ? "\nClick for its sources." : "")),
  svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 6 }),
  svg("text", { y: operands ? -4 : 4 }, svg("tspan.op", {}, op), dtype && svg("tspan.dtype", {}, ` ${dtype}`)),
  operands && svg("text", { y: 12 }, operands),
  tag && svg("text.tag", { x: -width / 2 + 2, y: height / 2 + 13 }, tag));
}

/** Fills `parent`. Returns a function that fits the whole graph into it. */
export function drawGraph(parent, { width, height, nodes, edges }, refocus) {
  const marks = new Map(nodes.map(({ id, mark }) => [id, mark]));
  const paths = edges.map(({ to, becomes, points: [first, ...rest] }) => svg(`path.edge.${becomes ? "becomes" : marks.get(to)}`, {
    d: `M${first}C${rest.join(" ")}${becomes ? "m-9,-5l8,5l-8,5" : ""}`,
  }));
  const light = (id) => edges.forEach(({ from, to }, i) => paths[i].classList.toggle("lit", from === id || to === id));
  let scale, x, y, last = null, travelled = 0;
  const scene = svg("g", {}, paths, nodes.map((node) => box(node, light, (id) => travelled < 4 && refocus(id))));
  const apply = () => scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  const picture = svg("svg", {
    onpointerdown: (pointer) => ([last, travelled] = [pointer, 0]),
    onpointermove(pointer) {
      if (!pointer.buttons || !last) return (last = null);
      const [across, down] = [pointer.clientX - last.clientX, pointer.clientY - last.clientY];
      [x, y, last, travelled] = [x + across, y + down, pointer, travelled + Math.hypot(across, down)];
      apply();
    },
    onwheel(wheel) {
      wheel.preventDefault();
      const { left, top } = picture.getBoundingClientRect(), [atX, atY] = [wheel.clientX - left, wheel.clientY - top];
      const factor = clamp(scale * Math.exp(-wheel.deltaY * (wheel.ctrlKey ? 0.01 : 0.002)), 0.02, 3) / scale;
      [scale, x, y] = [scale * factor, atX + (x - atX) * factor, atY + (y - atY) * factor];
      apply();
    },
  }, scene);
  parent.replaceChildren(picture);

  /** If it would be smaller than `least`, show the first change instead of the whole. */
  function fit(least = 0) {
    const { clientWidth: wide, clientHeight: tall } = parent;
    scale = clamp(Math.min((wide - 2 * MARGIN) / width, (tall - 2 * MARGIN) / height), least, 1.15);
    const centre = nodes.find(({ mark }) => mark) ?? nodes.at(-1);
    const offset = (room, length, at) =>
      length * scale <= room ? (room - length * scale) / 2 : clamp(room / 2 - at * scale, room - MARGIN - length * scale, MARGIN);
    [x, y] = [offset(wide, width, centre.x), offset(tall, height, centre.y)];
    apply();
  }
  fit(SMALLEST_READABLE);
  return () => fit();
}
