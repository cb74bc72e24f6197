// Loads the trace, and passes the address and the keys to the view that is open.

import { byId, count, showTip, time } from "./dom.js";
import * as kernels from "./kernels.js";
import * as rewrites from "./rewrites.js";
import * as state from "./state.js";
import * as timeline from "./timeline.js";
import { load, trace } from "./trace.js";

const VIEWS = { timeline, kernels, rewrites };
const current = () => (Object.hasOwn(VIEWS, state.text("view")) ? state.text("view") : "timeline");
let unfinished = 0;

function warn(text) {
  Object.assign(byId("warning"), { textContent: text, hidden: !text });
}

async function render() {
  unfinished++;
  document.body.ariaBusy = "true";
  warn(trace.warning);
  showTip(null);
  if (byId("search").value !== state.text("q")) byId("search").value = state.text("q");
  for (const tab of byId("tabs").children) {
    tab.ariaPressed = tab.dataset.view === current();
    byId(tab.dataset.view).hidden = tab.dataset.view !== current();
  }
  try {
    await VIEWS[current()].render();
  } catch (error) {
    warn(`This cannot be shown: ${error.message}. Is \`tinycore viz\` still running?`);
  }
  document.body.ariaBusy = --unfinished > 0;
}

function onKey(event) {
  const key = event.key.toLowerCase(), { target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input")) return (key === "escape" || key === "enter") && target.blur();
  if (key === "enter" && target.matches("button, a")) return;
  const everywhere = { "/": () => byId("search").select(), "?": () => byId("keys").showModal() };
  Object.keys(VIEWS).forEach((view, i) => (everywhere[i + 1] = () => state.change({ view })));
  const action = everywhere[key] ?? VIEWS[current()].keys[key];
  if (!action) return;
  event.preventDefault();
  action();
}

async function start() {
  await load();
  const launches = trace.kernels.reduce((sum, kernel) => sum + kernel.calls, 0);
  const compiling = Object.values(trace.units).reduce((sum, unit) => sum + unit.compile_seconds, 0);
  document.title = `${trace.name} · tinycore viz`;
  byId("facts").textContent = `${trace.name} · ${count(launches)} launches of ${count(trace.kernels.length)} kernels in ${time(trace.busy)} · ${time(compiling)} compiling`;
  byId("facts").title = trace.command.join(" ");
  for (const tab of byId("tabs").children) {
    tab.onclick = (click) => {
      if (click.detail) tab.blur(); // after a click, Enter belongs to the view
      state.change({ view: tab.dataset.view });
    };
  }
  byId("search").oninput = ({ target }) => state.change({ q: target.value });
  byId("show-keys").onclick = () => byId("keys").showModal();
  byId("keys").onclick = () => byId("keys").close();
  addEventListener("keydown", onKey);
  timeline.start();
  state.watch(render);
}

start().catch((error) => warn(`The trace cannot be shown: ${error.message}`));
