// Builds elements, and formats figures. Strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

function build(create, description, attributes, children) {
  const [tag, ...classes] = description.split(".");
  const element = create(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name !== "style") value == null || element.setAttribute(name, value);
    else for (const pair of Object.entries(value)) element.style.setProperty(...pair);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

/** `description` is a tag with classes, such as "div.row.chosen". */
export const html = (description, attributes = {}, ...children) =>
  build((tag) => document.createElement(tag), description, attributes, children);

export const svg = (description, attributes = {}, ...children) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), description, attributes, children);

export const button = (label, onclick, pressed) => html("button", { onclick, "aria-pressed": pressed }, label);
export const note = (text) => html("p.note", {}, text);
export const clamp = (value, lowest, highest) => Math.max(lowest, Math.min(highest, value));
export const reveal = (parent) => parent.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });

export function showTip(pointer, ...children) {
  const tip = fill(byId("tip"), children);
  tip.hidden = !tip.hasChildNodes();
  if (tip.hidden) return;
  tip.style.left = `${clamp(pointer.clientX + 14, 0, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${clamp(pointer.clientY + 16, 0, innerHeight - tip.offsetHeight - 8)}px`;
}

export const count = (value) => value.toLocaleString("en");
export const figure = (value) => value.toFixed(value >= 100 ? 0 : value >= 10 ? 1 : 2);

export function time(seconds) {
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} µs`;
}

export function size(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 3);
  return power ? `${figure(bytes / 1024 ** power)} ${["KiB", "MiB", "GiB"][power - 1]}` : `${Math.round(bytes)} B`;
}
