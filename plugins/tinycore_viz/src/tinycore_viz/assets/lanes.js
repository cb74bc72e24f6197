// Draws the timeline on a canvas. A frame costs a search for each pixel, however many events there are.

import { size, time } from "./dom.js";
import { events, trace } from "./trace.js";

export const GUTTER = 168;
const RULER = 30, EVENTS_HEIGHT = 38, MEMORY_HEIGHT = 140, FONT = "11px system-ui, sans-serif";
const ORDER = ["compile", "passes", "lists", "compute", "copy", "memory"];

/** The first position, from `low` on, for which `isPast` holds. */
export function search(low, high, isPast) {
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Each lane has the numbers of its events in `all`, or a memory `curve`. */
export function makeLanes() {
  const firstOf = (lane) => search(0, events.lane.length, (i) => events.lane[i] >= lane);
  const lanes = trace.lanes.map(([group, name], lane) => {
    const first = firstOf(lane);
    const all = new Uint32Array(firstOf(lane + 1) - first).map((_, i) => first + i);
    return { group, name, all, found: all, height: EVENTS_HEIGHT };
  }).filter((lane) => lane.all.length);
  for (const [group, curve] of Object.entries(trace.memory)) {
    lanes.push({ group, name: "memory", curve, height: MEMORY_HEIGHT });
  }
  const rank = (lane) => ORDER.indexOf(lane.name.split(" ")[0]);
  lanes.sort((a, b) => (b.group === "Host") - (a.group === "Host") || a.group.localeCompare(b.group) || rank(a) - rank(b));
  lanes.reduce((top, lane) => (lane.top = top) + lane.height, RULER);
  return lanes;
}

export function paint(canvas, lanes, { from, to, chosen, cursor }) {
  const width = canvas.clientWidth, height = lanes.reduce((sum, lane) => sum + lane.height, RULER);
  const pixels = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d"), theme = getComputedStyle(canvas);
  const color = (name) => theme.getPropertyValue(`--${name}`);
  const scale = Math.max(width - GUTTER, 1) / (to - from);
  const xOf = (at) => Math.max(GUTTER - 2, Math.min(width + 2, GUTTER + (at - from) * scale));
  const timeOf = (x) => from + (x - GUTTER) / scale;
  const box = (style, ...corners) => ((pen.fillStyle = style), pen.fillRect(...corners));
  const write = (style, ...placed) => ((pen.fillStyle = style), pen.fillText(...placed));
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  Object.assign(pen, { font: FONT, textBaseline: "middle" });
  box(color("page"), 0, 0, width, height);

  function ruler() {
    const least = 110 / scale, power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => power * factor >= least);
    const [factor, unit] = to >= 1 ? [1, "s"] : [1e3, "ms"];
    const digits = Math.max(0, -Math.floor(Math.log10(step * factor) + 1e-9));
    for (let tick = Math.ceil(from / step); tick * step < to; tick++) {
      const x = Math.round(xOf(tick * step));
      box(color("raised"), x, 8, 1, height);
      write(color("faint"), `${(tick * step * factor).toFixed(digits)} ${unit}`, x + 5, 16);
    }
  }

  function bars(lane, numbers) {
    let i = Math.max(0, search(0, numbers.length, (k) => events.start[numbers[k]] >= from) - 1);
    while (i < numbers.length && events.start[numbers[i]] < to) {
      const event = numbers[i], item = trace.items[events.item[event]];
      const left = xOf(events.start[event]), length = xOf(events.end[event]) - left;
      box(item.color, length < 1 ? Math.floor(left) : left, lane.top + 5, Math.max(1, length - (length > 4)), lane.height - 10);
      const room = Math.floor((length - 10) / 6.3);
      if (room > 3) {
        const label = item.name.length > room ? `${item.name.slice(0, room - 1)}…` : item.name;
        write("#11141b", label, left + 6, lane.top + lane.height / 2, length - 8);
      }
      // Of the events that start within this pixel, only the last can reach beyond it.
      const next = timeOf(Math.floor(left) + 1);
      const beyond = search(i + 1, numbers.length, (k) => events.start[numbers[k]] >= next);
      i = beyond - 1 > i && events.end[numbers[beyond - 1]] > next + 1 / scale ? beyond - 1 : beyond;
    }
  }

  function memory({ curve: { times, totals, peak, peak_time }, top, height: tall, group }) {
    const bottom = top + tall - 1, yOf = (bytes) => bottom - (bytes / (peak || 1)) * (tall - 26);
    let i = search(0, times.length, (k) => times[k] > from);
    pen.beginPath();
    pen.moveTo(GUTTER - 2, bottom);
    for (let x = GUTTER - 1; x <= width + 1; x++) {
      let most = totals[i - 1] ?? 0;
      for (const end = timeOf(x + 1); i < times.length && times[i] < end; i++) most = Math.max(most, totals[i]);
      pen.lineTo(x, yOf(most));
    }
    pen.lineTo(width + 2, bottom);
    Object.assign(pen, { strokeStyle: color("added"), fillStyle: color("added"), lineWidth: 1.5 });
    pen.stroke();
    pen.globalAlpha = 0.16;
    pen.fill();
    pen.globalAlpha = 1;
    if (peak_time >= from && peak_time <= to) {
      box(color("number"), xOf(peak_time) - 3, yOf(peak) - 3, 6, 6);
      write(color("number"), `peak ${size(peak)}`, Math.min(xOf(peak_time) + 7, width - 90), top + 13);
    }
    if (cursor?.device === group) box(color("number"), xOf(cursor.at), top, 1, tall);
  }

  ruler();
  for (const lane of lanes) {
    if (lane.curve) {
      memory(lane);
      continue;
    }
    pen.globalAlpha = 0.15;
    if (lane.found !== lane.all) bars(lane, lane.all);
    pen.globalAlpha = 1;
    bars(lane, lane.found);
    if (chosen !== null && chosen >= lane.all[0] && chosen <= lane.all.at(-1)) {
      const left = xOf(events.start[chosen]);
      Object.assign(pen, { strokeStyle: color("text"), lineWidth: 2 });
      pen.strokeRect(left - 1, lane.top + 3, xOf(events.end[chosen]) - left + 1, lane.height - 6);
    }
  }
  box(color("panel"), 0, 0, GUTTER, height);
  write(color("faint"), `${time(to - from)} in view`, 14, 16);
  lanes.forEach((lane, i) => {
    const opens = lane.group !== lanes[i - 1]?.group;
    if (opens) box(color("line"), 0, lane.top, width, 1);
    Object.assign(pen, { font: `bold ${FONT}`, textAlign: "left" });
    if (opens) write(color("text"), lane.group, 14, lane.top + EVENTS_HEIGHT / 2, 100);
    Object.assign(pen, { font: FONT, textAlign: "right" });
    write(color("faint"), lane.name, GUTTER - 10, lane.top + EVENTS_HEIGHT / 2, opens ? 60 : GUTTER - 20);
  });
  pen.textAlign = "left";
}
