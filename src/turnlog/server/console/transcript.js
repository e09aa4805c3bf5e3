// Draws a log's conversation: messages, calls, and within a call its sub-agent's own.

import { arrange, h, icon, keyed } from "./dom.js";
import { Log } from "./log.js";
import { link, markdown } from "./markdown.js";
import { clock, duration, literal, statusWord, t } from "./words.js";

const CHILD_POLL_MS = 700; // a stream for each would use up the browser's six connections

export const badge = (status) => h("span.badge", { "data-status": status }, statusWord(status));

export class Transcript {
  #children = new Map();
  #unfolded = new Map();

  /** `readChild(id, after)` gives a page of a sub-agent's events. Only operators have one. */
  constructor(readChild) {
    this.readChild = readChild;
  }

  /** The nodes of the log's items and drafts. */
  draw(log) {
    const isShown = (item) => !(item.terminal && ["ok", "running"].includes(item.status));
    return this.#nodes([...log.items.filter(isShown), ...log.drafts.values()]);
  }

  #nodes = keyed(
    (item) => `${item.id} ${item.revision}`,
    (item) => {
      const note = (label, body) =>
        this.#foldable("note", item, item.draft, t(label), h("div.said", { dir: "auto" }, body));
      switch (item.role) {
        case "call":
          return this.#call(item);
        case "thinking":
          return note("Reasoning", item.text);
        case "system":
          return note("System", item.text);
        case "summary":
          return note("Older messages were summarised", item.text);
        case "ending":
          return h("p.ending", {}, badge(item.reason), item.stop_reason);
        default:
          return message(item);
      }
    },
  );

  /** A <details> that stays as the reader left it when it is drawn again. */
  #foldable(kind, { id }, startsOpen, summary, ...body) {
    const onclick = () => this.#unfolded.set(id, !node.open);
    const head = h("summary", { onclick }, icon("chevron"), summary);
    const node = h(`details.${kind}`, { open: this.#unfolded.get(id) ?? startsOpen }, head, body);
    return node;
  }

  #call(call) {
    const part = (label, value) =>
      value != null && [h("h3", {}, t(label)), h("pre", { tabindex: 0 }, literal(value))];
    const child = this.#child(call);
    const gist = Object.values(call.input ?? {}).map((value) => literal(value, 0));
    const summary = [
      h("code", {}, call.name),
      h("span.gist", {}, gist.join(", ").slice(0, 200)),
      call.answer?.by && h("span.by", {}, t(`${call.answer.status} by {}`, call.answer.by)),
      call.seconds > 0 && h("span.time", {}, duration(call.seconds)),
      call.partial && h("span.by", {}, t("what it had done stands")),
      badge(call.status),
    ];
    const parts = [
      part("Arguments", call.input),
      part("Result", call.output),
      part("Reason", call.reason),
    ];
    const isHidden = call.withheld || !parts.some(Boolean);
    const hidden = isHidden && h("p.quiet", {}, t("The details are hidden."));
    const body = h("div.parts", {}, parts, call.media?.map(attachment), hidden);
    const node = this.#foldable("call", call, false, summary, body);
    return child ? h("div.parent", {}, node, child) : node;
  }

  /** The element that holds a sub-agent's conversation, if this may be a sub-agent's call. */
  #child(call) {
    if (!this.readChild || Object.keys(call.input ?? {}).join() !== "task") return null;
    if (!this.#children.has(call)) {
      const node = h("div.child", {
        role: "group",
        "aria-label": `${t("Sub-agent")} ${call.name}`,
      });
      this.#children.set(call, node);
      this.#watch(call, node);
    }
    return this.#children.get(call);
  }

  async #watch(call, node) {
    const log = new Log();
    const transcript = new Transcript(this.readChild);
    let read = -1; // the revision of the call, when the child's log was last read to its end
    do {
      const { revision, status } = call;
      if (status === "running" || read !== revision) {
        const absent = (refusal) => ({ events: [], more: refusal.status !== 404 });
        const page = await this.readChild(call.call, log.after).catch(absent);
        for (const event of page.events) log.apply(event);
        arrange(node, transcript.draw(log));
        if (!page.more) read = revision;
        if (!page.more && !["running", "waiting"].includes(status)) return;
      }
      await new Promise((resolve) => setTimeout(resolve, CHILD_POLL_MS));
    } while (node.isConnected);
  }
}

export function message({ role, text, media, by, at, draft, interrupted, sources }) {
  return h(
    `article.message.${role}${by ? ".human" : ""}${draft ? ".draft" : ""}`,
    { "aria-busy": draft && "true" },
    by && h("div.by", { title: clock(at) }, icon("person"), `${t("Operator")} · ${by}`),
    role === "user" ? h("div.said", { dir: "auto" }, text) : markdown(text),
    media.map(attachment),
    sources?.map(citation),
    interrupted && h("p.quiet", {}, t("Interrupted")),
  );
}

function citation({ id, title, url, text = "" }) {
  const label = title ?? url ?? text.slice(0, 200);
  return h("div.file.source", { title: text }, id && `[^${id}] `, (url && link(url, label)) || label);
}

function attachment({ mime_type, data, url, name }) {
  if (data && /^image\/(png|jpeg|gif|webp)$/.test(mime_type)) {
    return h("img", { src: `data:${mime_type};base64,${data}`, alt: name ?? t("Image") });
  }
  return h("div.file", {}, name ?? url ?? mime_type);
}
