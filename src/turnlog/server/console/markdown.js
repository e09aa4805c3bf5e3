// The Markdown that models write, as DOM nodes. HTML stays text, and an image is only a link.

import { h } from "./dom.js";
import { t } from "./words.js";

const MAX_DEPTH = 8;

const FENCE = /^ {0,3}(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/s;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,80} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
const DIVIDER = /^:?-+:?$/;

// Every span is bounded, so that text full of unclosed marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /(?<image>!)?\[(?<label>[^[\]]{0,500})\]\((?<href>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>https?:\/\/(?:[!#-'*-;=?-~]|\([\w%,.-]{0,99}\)){0,2000}(?:[\w/=#-]|\([\w%,.-]{0,99}\)))/,
    /(?<mark>\*{1,3}|~~|(?<!\w)_{1,2})(?<inner>[^\s*_](?:.{0,500}?[^\s*])??)\k<mark>(?!\*|(?<=_)\w)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gs",
);

export const markdown = (text) => h("div.prose", { dir: "auto" }, blocks(text.split(/\r?\n/), 0));

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return h("p", {}, lines.join("\n"));
  const nodes = [];
  for (let at = 0; at < lines.length;) {
    const read = lines[at].trim() ? (readerAt(lines, at) ?? paragraph) : null;
    const [node, next] = read ? read(lines, at, depth) : [null, at + 1];
    nodes.push(node);
    at = next;
  }
  return nodes;
}

/** What reads the block that starts here, unless it is a paragraph. It gives [node, next line]. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fenced;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [h("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  const below = line.includes("|") && lines[at + 1]?.includes("-") ? cells(lines[at + 1]) : [];
  return below.length && below.every((cell) => DIVIDER.test(cell)) ? table : null;
}

function until(lines, from, ends) {
  let at = from;
  while (at < lines.length && !ends(lines[at], at)) at++;
  return at;
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, n) => !line.trim() || readerAt(lines, n));
  return [h("p", {}, inline(lines.slice(at, end).join("\n"))), end];
}

function fenced(lines, at) {
  const [, fence] = FENCE.exec(lines[at]);
  const end = until(lines, at + 1, (line) => FENCE.exec(line)?.[1].startsWith(fence));
  const code = h("code", {}, lines.slice(at + 1, end).join("\n"));
  return [h("pre", { tabindex: 0 }, code), end + 1];
}

function heading(lines, at) {
  const [, hashes, text] = HEADING.exec(lines[at]);
  return [h(`h${Math.min(hashes.length + 1, 6)}`, {}, inline(text)), at + 1];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [h("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, at, depth) {
  const start = ITEM.exec(lines[at])[2];
  const items = [];
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !start;) {
    const indent = (line) => line.search(/[^ ]/);
    const end = until(lines, at + 1, (line) => line.trim() && indent(line) < item[1].length + 2);
    const outdent = (line, n) => line.slice(Math.min(item[0].length, n ? indent(line) : Infinity));
    items.push(h("li", {}, blocks(lines.slice(at, end).map(outdent), depth + 1)));
    at = end;
  }
  return [h(start ? "ol" : "ul", { start }, items), at];
}

function cells(line) {
  return line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim());
}

function table(lines, at) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const sides = cells(lines[at + 1]).map(
    (c) => c.endsWith(":") && (c[0] === ":" ? "center" : "end"),
  );
  const row = (tag, line) =>
    h(
      "tr",
      {},
      cells(line).map((cell, n) => h(tag, { "data-align": sides[n] }, inline(cell))),
    );
  const body = h(
    "tbody",
    {},
    lines.slice(at + 2, end).map((line) => row("td", line)),
  );
  return [h("div.table", {}, h("table", {}, h("thead", {}, row("th", lines[at])), body)), end];
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return text;
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [nodes, text.slice(at)];
}

function span(
  { 0: whole, groups: { escaped, code, image, label, href, url, mark, inner } },
  depth,
) {
  if (escaped) return escaped;
  if (code) return h("code", {}, code);
  if (url) return link(url, url);
  if (href)
    return link(href, image ? `${t("Image")}: ${label || href}` : inline(label, depth)) ?? whole;
  const content = inline(inner, depth);
  if (mark === "~~") return h("del", {}, content);
  const emphasised = mark.length === 2 ? content : h("em", {}, content);
  return mark.length === 1 ? emphasised : h("strong", {}, emphasised);
}

export function link(href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
