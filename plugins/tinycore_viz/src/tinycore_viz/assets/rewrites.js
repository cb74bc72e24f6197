// From a kernel to its passes, from a pass to its matches, and the graph or the code of each.

import { code } from "./code.js";
import { button, byId, clamp, count, fill, html, note, reveal, time } from "./dom.js";
import { drawGraph } from "./graph.js";
import * as state from "./state.js";
import { ask, isFound, lineOf, place, siteCard, swatch, trace } from "./trace.js";

const LISTED_MATCHES = 300;
let loaded = {}, shown = null, fit = null, renders = 0;

const row = (isChosen, onclick, ...children) => html(isChosen ? "div.row.chosen" : "div.row", { onclick }, children);
const faint = (text) => html("span.faint", {}, text);
const hasGraph = (pass) => pass.after !== null;
const goTo = (changes) => state.change({ match: null, focus: null, ...changes });

function chosenUnit() {
  const schedules = Object.values(trace.units).filter((unit) => unit.kind === "schedule");
  const units = [...trace.kernels, ...schedules].filter(isFound);
  return { units, unit: trace.units[state.number("unit")] ?? units[0] };
}

/** What the second column lists: passes by number, then the listings by name. */
function stagesOf(detail) {
  const passes = detail.passes.map((pass, key) => ({ ...pass, key: `${key}` }));
  const listings = ["source", "disassembly"].filter((key) => detail[key]);
  return [...passes, ...listings.map((key) => ({ key, name: key, listing: detail[key], matches: [] }))];
}

function stepUnit(distance) {
  const { units, unit } = chosenUnit(), next = units[clamp(units.indexOf(unit) + distance, 0, units.length - 1)];
  if (next) goTo({ unit: next.id, pass: shown?.stage?.listing ? shown.stage.key : null });
}

// These read the address, since keys can come faster than graphs.
const stageIn = (stages) => stages.find(({ key }) => key === state.text("pass")) ?? stages[0];

function stepPass(distance) {
  if (!shown?.stage) return;
  const { stages, unit } = shown;
  goTo({ unit: unit.id, pass: stages[clamp(stages.indexOf(stageIn(stages)) + distance, 0, stages.length - 1)].key });
}

function stepMatch(distance) {
  if (!shown?.stage) return;
  const match = clamp(state.number("match", -1) + distance, -1, stageIn(shown.stages).matches.length - 1);
  goTo({ unit: shown.unit.id, match: match < 0 ? null : match });
}

const toggle = (key, value) => state.change({ [key]: state.text(key) === value ? null : value, focus: null });

export const keys = {
  k: () => stepUnit(-1),
  j: () => stepUnit(1),
  arrowup: () => stepPass(-1),
  arrowdown: () => stepPass(1),
  arrowleft: () => stepMatch(-1),
  arrowright: () => stepMatch(1),
  b: () => toggle("side", "before"),
  t: () => toggle("as", "text"),
  f: () => fit?.(),
};

function listUnits(units, chosen) {
  const section = (kind, title) => [html("h2", {}, title), units.filter((unit) => unit.kind === kind).map((unit) =>
    row(unit === chosen, () => goTo({ unit: unit.id, pass: null }),
      html("span.mono", { title: unit.name }, swatch(unit.color), unit.name),
      faint(time(kind === "kernel" ? unit.seconds : unit.compile_seconds)),
      html("span.below.faint", {}, lineOf(unit.sites))))];
  fill(byId("units"), section("kernel", "Kernels, by run time"), section("schedule", "Schedules"));
}

function listStages({ unit, stages, stage }) {
  const line = (own) => {
    const element = row(own === stage, () => goTo({ unit: unit.id, pass: own.key }),
      html("span", { title: own.name }, own.name),
      !own.listing && faint([own.matches.length && html("span.count", { title: "matches" }, count(own.matches.length)), time(own.seconds)]));
    element.classList.toggle("idle", !own.listing && (!hasGraph(own) || own.before === own.after));
    return element;
  };
  fill(byId("passes"),
    html("h2", {}, "Passes"), stages.filter((own) => !own.listing).map(line),
    !trace.has_rewrites && note("This trace is a profile only. Record one without VIZ_REWRITES=0 for the passes."),
    unit.kind === "kernel" && html("h2", {}, "Code"), stages.filter((own) => own.listing).map(line));
}

function listMatches({ unit, stage, match }) {
  const matches = stage?.matches ?? [], rule = trace.rules[matches[match]?.[0]];
  const first = clamp((match ?? 0) - LISTED_MATCHES / 2, 0, Math.max(0, matches.length - LISTED_MATCHES));
  const more = (number) => row(false, () => goTo({ match: number }), faint("more…"));
  fill(byId("matches"),
    html("div.rule", {}, rule
      ? [html("h3", {}, rule.name), html("p.note", { title: rule.file }, `${place([rule.file, rule.line])} · ${time(matches[match][3])} here · ${count(rule.calls)} in all, ${time(rule.seconds)}`), code(rule.source, rule.line)]
      : [html("h3", {}, unit.name), html("h2", {}, "Made by"), unit.sites.map((site, i) => siteCard(site, i ? ", fused in" : ""))]),
    html("h2", {}, `${count(matches.length)} matches`),
    html("div.list", {},
      matches.length && row(match === null, () => goTo({}), html("span", {}, "The whole pass")),
      first > 0 && more(first - 1),
      matches.slice(first, first + LISTED_MATCHES).map(([id, , , seconds], i) =>
        row(first + i === match, () => goTo({ unit: unit.id, match: first + i }),
          html("span.mono", {}, faint(`${first + i + 1} `), trace.rules[id]?.name), faint(time(seconds)))),
      first + LISTED_MATCHES < matches.length && more(first + LISTED_MATCHES)));
}

async function showStage({ unit, stage, match }, isCurrent) {
  const picture = byId("picture"), status = (...parts) => html("span.status", {}, parts);
  if (!stage || stage.listing || (match === null && !hasGraph(stage))) {
    fit = null;
    fill(byId("toolbar"), status(`${stage?.name ?? ""} of ${unit.name}`));
    fill(picture, stage?.listing ? code(stage.listing) : note("This step leaves no new graph."));
    return picture.scrollTo(0, 0);
  }
  const as = state.text("as", null), side = state.text("side") === "before" ? "before" : "after", focus = state.number("focus");
  const answer = await ask("graph", { unit: unit.id, pass: stage.key, match, side, as, focus });
  if (!isCurrent()) return;
  const isText = Array.isArray(answer);
  if (isText) fill(picture, code(answer)).querySelector(".added, .removed")?.scrollIntoView({ block: "center" });
  fit = isText ? null : drawGraph(picture, answer, (id) => state.change({ focus: id }));
  const key = (mark) => html(`span.key.${mark}`, {}, `■ ${mark}  `);
  fill(byId("toolbar"),
    status(
      stage.before === stage.after && match === null ? "unchanged · " : [(match !== null || side === "before") && key("removed"), (match !== null || side === "after") && key("added")],
      isText ? `${count(answer.length)} lines` : `${count(answer.nodes.length)}${answer.nodes.some((node) => node.cut) ? ` of ${count(answer.total)}` : ""} nodes`),
    focus !== null && button("Back to the root", () => state.change({ focus: null })),
    match === null && button("Before", keys.b, side === "before"),
    button("Text", keys.t, isText),
    fit && button("Fit", fit));
}

export async function render() {
  const ticket = ++renders, isCurrent = () => ticket === renders, { units, unit } = chosenUnit();
  listUnits(units, unit);
  reveal(byId("units"));
  if (!unit) return ["passes", "matches", "toolbar", "picture"].forEach((id) => fill(byId(id), id === "picture" && note("Nothing was found.")));
  if (loaded.unit !== unit) loaded = { unit, stages: ask("unit", { unit: unit.id }).then(stagesOf) };
  const stages = await loaded.stages, stage = stageIn(stages);
  if (!isCurrent()) return;
  shown = { unit, stages, stage, match: stage?.matches[state.number("match")] ? state.number("match") : null };
  listStages(shown);
  listMatches(shown);
  [byId("passes"), byId("matches")].forEach(reveal);
  await showStage(shown, isCurrent);
}
