// The whole view lives in the address, so that a link restores it and Back undoes a jump.

let values, listener, saving;
const read = () => (values = new URLSearchParams(location.hash.slice(1)));
const save = () => history.replaceState(null, "", `#${values}`);
read();

export const text = (key, otherwise = "") => values.get(key) ?? otherwise;

export function number(key, otherwise = null) {
  const value = parseFloat(values.get(key));
  return Number.isFinite(value) ? value : otherwise;
}

function assign(changes) {
  clearTimeout(saving);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === "") values.delete(key);
    else values.set(key, value);
  }
}

/** For changes at every frame. Browsers limit how often the address may change. */
export function remember(changes) {
  assign(changes);
  saving = setTimeout(save, 150);
}

export function change(changes) {
  if ("view" in changes) {
    save();
    history.pushState(null, "", location.hash);
  }
  assign(changes);
  save();
  listener();
}

export function watch(render) {
  listener = render;
  addEventListener("hashchange", () => {
    clearTimeout(saving);
    read();
    render();
  });
  render();
}
