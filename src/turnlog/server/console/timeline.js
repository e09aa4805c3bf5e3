// Draws each turn: its model requests, calls and waits along a time axis, and how it ended.

import { arrange, h, keyed } from "./dom.js";
import { badge } from "./transcript.js";
import { clock, count, duration, statusWord, t } from "./words.js";

export class Timeline {
  #empty = h("p.quiet", {}, t("Each turn’s calls, times and tokens appear here."));
  #turns = keyed((turn) => `${turn.number} ${turn.revision}`, turnCard);
  node = h("aside.timeline", { "aria-label": t("Timeline"), tabindex: 0 });

  /** The latest turn comes first. */
  draw(log) {
    arrange(this.node, log.turn ? this.#turns(log.turns.toReversed()) : [this.#empty]);
  }
}

function tokens({ input_tokens = 0, output_tokens = 0 } = {}) {
  if (!(input_tokens + output_tokens)) return "";
  return `${t("{} in", count(input_tokens))} · ${t("{} out", count(output_tokens))}`;
}

function turnCard({ number, at, status, seconds, spans, result }) {
  const isOver = status !== "running";
  const spent = isOver && (result.usage.input_tokens ?? 0) + (result.usage.output_tokens ?? 0);
  const totals = [duration(seconds), spent && t("{} tokens", count(spent))].filter(Boolean);
  return h(
    "section.turn",
    {},
    h("header", {}, h("h2", {}, t("Turn {}", number)), badge(status)),
    h("p.totals", {}, h("span", {}, clock(at)), h("span", {}, totals.join(" · "))),
    h(
      "ol",
      {},
      spans.map((span) => spanRow(span, seconds)),
    ),
    isOver && result.pending.map((wait) => h("p.open", {}, h("code", {}, wait.name), t("waiting"))),
    isOver && result.stop_reason && h("p.quiet", {}, result.stop_reason),
  );
}

function spanRow({ kind, name, status, usage, seconds, start, end }, total) {
  const bar = h("i");
  bar.style.setProperty("--from", start / (total || 1));
  bar.style.setProperty("--size", (end - start) / (total || 1));
  const isModel = kind === "model";
  return h(
    "li",
    { "data-kind": kind, "data-status": status },
    isModel ? h("span", { title: name }, t("Model")) : h("code", {}, name),
    h("span.detail", {}, isModel ? tokens(usage) : statusWord(status)),
    h("span.time", {}, duration(seconds)),
    h("div.track", {}, bar),
  );
}
