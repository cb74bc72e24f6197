// Numbered lines of code, with enough colour for Python, C, LLVM IR, assembly and our own IR.

import { html } from "./dom.js";

const MOST_COLOURED = 4000;
const WORDS = "def return if else elif for while in is not and or None True False lambda const void define declare call load store br phi ret";
const KINDS = ["comment", "string", "register", "number", "word"];
const TOKEN = new RegExp([
  /((?:^\s*; |# |\/\/).*)/,
  /("[^"]*")/,
  /([%@][\w.]+|\br\d+\b)/,
  /(\b\d[\w.]*)/,
  new RegExp(`\\b(${WORDS.replaceAll(" ", "|")}|[A-Z][A-Z_]+)\\b`),
].map((part) => part.source).join("|"), "g");

function coloured(text) {
  const parts = [];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    parts.push(text.slice(done, match.index), html(`span.${KINDS[match.slice(1).findIndex(Boolean)]}`, {}, match[0]));
    done = match.index + match[0].length;
  }
  return [parts, text.slice(done)];
}

/** `lines` is a string, or a list of { text, mark }. */
export function code(lines, first = 1) {
  if (typeof lines === "string") lines = lines.trimEnd().split("\n").map((text) => ({ text }));
  return html("pre", {}, lines.map(({ text, mark = "" }, i) =>
    html(`div.${mark}`, { "data-line": first + i }, i < MOST_COLOURED ? coloured(text) : text)));
}
