// The page of one session: it follows the log, and sends what the person does.

import { Session, randomId } from "./api.js";
import { Composer } from "./composer.js";
import { confirm } from "./dialogs.js";
import { arrange, button, h, icon, iconButton, keyed } from "./dom.js";
import { Log } from "./log.js";
import { Timeline } from "./timeline.js";
import { Transcript, message } from "./transcript.js";
import { waitCard, waitKey } from "./waits.js";
import { t } from "./words.js";

const RECONNECT_MS = 1000;
const NEAR_END_PX = 24;

export class Chat {
  #log = new Log();
  #timeline = new Timeline();
  #outbox = [];
  #operator = null;
  #allowed = [];
  #connection = null;
  #frame = 0;
  #closed = false;
  #sticks = true;

  /** With no `where`, the session is made by the first message. */
  constructor(shell, where) {
    const { me } = shell;
    this.shell = shell;
    this.exists = Boolean(where);
    this.session = new Session(where ?? { session: `session_${randomId()}`, user: me.user });
    const readChild = (child, after) => this.session.get("/events", { child, after, limit: 1000 });
    this.transcript = new Transcript(me.operator ? readChild : null);
    this.composer = new Composer({
      deliver: (text, key) => this.#deliver(text, key),
      stop: () => this.#attempt(() => this.session.post("/cancel")),
      draftKey: `turnlog.draft ${where ? this.session.link : ""}`,
    });
    this.node = this.#build();
    this.#draw();
    this.refresh();
  }

  focus() {
    (this.composer.box.disabled ? this.scroller : this.composer.box).focus();
  }

  /** A hidden tab lets go of its stream, since a browser has only six connections to a server. */
  async refresh() {
    if (!this.exists || this.#closed) return;
    if (document.hidden) return this.#connection?.abort();
    if (!this.#connection) this.#follow();
    const found = await this.session.get("").catch(() => null);
    if (found) [this.#operator, this.#allowed] = [found.operator, found.allowed];
    this.#redraw();
  }

  close() {
    this.#closed = true;
    this.#connection?.abort();
  }

  #build() {
    const { me, menu } = this.shell;
    const logo = h("img", { src: "console/icon.svg", alt: "" });
    const promise = t("Every message, call and approval is kept in the session’s log.");
    this.welcome = h(
      "div.blank",
      {},
      logo,
      h("h2", {}, t("Talk to {}", me.agent)),
      h("p", {}, promise),
    );
    this.working = h(
      "div.working",
      { role: "img", "aria-label": t("Working") },
      h("i"),
      h("i"),
      h("i"),
    );
    this.retry = button(t("Try again"), () => this.#attempt(() => this.session.post("/continue")));
    this.items = h("div.items", { role: "log", "aria-label": t("Conversation") });
    this.scroller = this.#stickyScroller();
    this.title = h("h1", { dir: "auto" });
    this.subtitle = h("p");
    this.banner = h("p.banner", { role: "status" });
    this.problem = h("p.problem", { role: "alert" });
    this.handover = button([icon("person"), h("span")], () => this.#handOver(), "handover");
    this.verbs = {
      fork: iconButton("fork", t("Fork"), () => this.#attempt(() => this.#fork())),
      delete: iconButton("trash", t("Delete"), () => this.#attempt(() => this.#delete())),
    };
    this.tools = h(
      "div.row",
      {},
      me.operator && this.handover,
      Object.values(this.verbs),
    );
    const toggle = iconButton("timeline", t("Timeline"), () => node.classList.toggle("toggled"));
    const hint = h("p.hint", {}, t("Enter sends. Shift+Enter adds a line."));
    const foot = h("footer", {}, this.problem, this.banner, this.composer.node, hint);
    const head = h(
      "header.bar",
      {},
      menu,
      h("hgroup", {}, this.title, this.subtitle),
      this.tools,
      toggle,
    );
    const node = h(
      "main.chat",
      {},
      head,
      h("div.talk", {}, this.scroller, foot),
      this.#timeline.node,
    );
    return node;
  }

  /** It stays at its end as the conversation grows, unless the reader has scrolled up. */
  #stickyScroller() {
    let before = 0;
    const onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = node;
      if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#sticks = true;
      else if (scrollTop < before) this.#sticks = false;
      before = scrollTop;
    };
    const onclick = ({ target }) => (this.#sticks &&= !target.closest("summary"));
    const node = h("div.scroller", { tabindex: -1, onscroll, onclick }, this.items);
    const sizes = new ResizeObserver(() => this.#sticks && node.scrollTo(0, node.scrollHeight));
    for (const each of [node, this.items]) sizes.observe(each);
    return node;
  }

  async #follow() {
    const { signal } = (this.#connection = new AbortController());
    let problem = t("Reconnecting…");
    try {
      const began = Date.now();
      for await (const event of this.session.follow(this.#log.after, signal)) this.#take(event);
      if (Date.now() - began > RECONNECT_MS) return this.#follow(); // it asks for our cookie again
    } catch (error) {
      if (error.status >= 400 && error.status < 500) problem = error.message;
    }
    this.#connection = null;
    if (!signal.aborted) this.problem.textContent = problem;
    if (problem === t("Reconnecting…")) setTimeout(() => this.refresh(), RECONNECT_MS);
  }

  #take(event) {
    this.#log.apply(event);
    if (event.type === "connected") this.problem.textContent = "";
    if (event.type?.startsWith("session.status")) this.shell.refresh();
    const own = this.#outbox.findIndex(
      (sent) => event.type === sent.type && event.text === sent.text,
    );
    if (own >= 0) this.#outbox.splice(own, 1);
    this.#redraw();
  }

  async #attempt(action) {
    this.problem.textContent = "";
    try {
      await action();
      return true;
    } catch (error) {
      this.problem.textContent = t(error.message);
      return false;
    }
  }

  get #isReplying() {
    return this.shell.me.operator && this.#operator !== null;
  }

  async #deliver(text, key) {
    if (this.#isReplying) return this.#attempt(() => this.session.post("/replies", { text }, key));
    const sent = { type: "user.message", role: "user", text, key, media: [], draft: true };
    this.#outbox.push(sent);
    this.#sticks = true;
    this.#draw();
    let accepted;
    const isTaken = await this.#attempt(async () => {
      accepted = await this.session.post("/messages", { text }, key);
    });
    if (accepted?.turn === 0) {
      // a guard stopped it, and nothing was stored
      this.problem.textContent =
        accepted.result.text || accepted.result.stop_reason || t("stopped");
    } else if (isTaken && !this.exists) {
      this.exists = true;
      this.composer.draftKey = `turnlog.draft ${this.session.link}`;
      if (!this.#closed) history.replaceState(null, "", this.session.link);
      this.refresh();
    }
    // It goes once the log has passed it, too: middleware may have rewritten the text.
    sent.after = accepted?.turn ? accepted.after : -1;
    this.#redraw();
    return isTaken;
  }

  async #handOver() {
    await this.#attempt(() =>
      this.session.post(this.#operator === null ? "/takeover" : "/handback"),
    );
    await this.refresh();
    this.#draw();
    this.focus();
  }

  async #fork() {
    const { session } = await this.session.post("/fork");
    location.hash = new Session({ ...this.session.where, session }).link;
  }

  async #delete() {
    if (!(await confirm(t("Delete this session for good?"), t("Delete")))) return;
    await this.session.post("/cancel");
    await this.session.delete();
    location.hash = "";
  }

  #redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (!this.#closed) this.#draw();
    });
  }

  #waits = keyed(waitKey, (wait) => waitCard(wait, { onAnswered: () => this.focus() }));
  #unsent = keyed((sent) => sent.key, message);

  #draw() {
    const log = this.#log;
    this.#outbox = this.#outbox.filter((sent) => !(sent.after < log.after));
    arrange(this.items, [
      !this.exists && !this.#outbox.length && this.welcome,
      ...this.transcript.draw(log),
      log.turn?.status === "failed" && this.retry,
      ...this.#waits(log.waits),
      ...this.#unsent(this.#outbox),
      log.running && !log.drafts.size && this.working,
    ]);
    this.#timeline.draw(log);
    this.#drawFrame();
  }

  #drawFrame() {
    const { me } = this.shell;
    const { user, session } = this.session.where;
    const first = this.#log.items.find((item) => item.role === "user")?.text.slice(0, 120);
    const isTaken = this.#operator !== null;
    const texts = new Map([
      [this.title, first || (this.exists ? session : t("New chat"))],
      [this.subtitle, this.exists ? `${user} · ${session}` : ""],
      [this.handover.lastChild, t(isTaken ? "Hand back" : "Take over")],
      [this.banner, isTaken ? t("{} has taken this conversation over.", this.#operator) : ""],
    ]);
    for (const [node, text] of texts) if (node.textContent !== text) node.textContent = text;
    this.tools.hidden = !this.exists;
    for (const [verb, node] of Object.entries(this.verbs))
      node.hidden = !this.#allowed.includes(verb);
    const disabled = user !== me.user && !this.#isReplying;
    let placeholder = disabled ? t("Take over to reply") : t("Message {}", me.agent);
    if (this.#isReplying) placeholder = t("Reply in the agent’s place");
    this.composer.draw({ placeholder, disabled, running: this.#log.running });
  }
}
