// Signs in, keeps the lists fresh, and shows the page that the address names.

import { rememberToken, request } from "./api.js";
import { Chat } from "./chat.js";
import { askForToken } from "./dialogs.js";
import { button, h, iconButton } from "./dom.js";
import { Inbox } from "./inbox.js";
import { Sidebar, applyTheme } from "./sidebar.js";
import { language, t } from "./words.js";

const POLL_MS = 3000;
const PAGE = 50;

const address = () => new URLSearchParams(location.hash.slice(1));

class Shell {
  sessions = [];
  waits = null;
  hasMore = false;
  menu = iconButton("menu", t("Menu"), () => this.#drawer(true));
  #pages = 1;
  #loading = false;
  #stale = false;

  constructor(me) {
    this.me = me;
    this.sidebar = new Sidebar(this);
    const skip = button(t("Skip to the message box"), () => this.page.focus(), "skip");
    const scrim = h("div.scrim", { onclick: () => this.#drawer(false) });
    document.body.replaceChildren(skip, this.sidebar.node, scrim);
    this.sidebar.node.addEventListener("click", ({ target }) => {
      if (target.closest("a")) this.#drawer(false);
    });
    addEventListener("keydown", ({ key }) => key === "Escape" && this.#drawer(false));
    addEventListener("hashchange", () => this.#route());
    document.addEventListener("visibilitychange", () => this.refresh());
    setInterval(() => this.refresh(), POLL_MS);
    this.#route();
  }

  showMore() {
    this.#pages++;
    this.refresh();
  }

  /** Reload the lists. Calls that come meanwhile add up to one more reload. */
  async refresh() {
    this.#stale = true;
    if (this.#loading) return;
    this.#loading = true;
    while (this.#stale) {
      this.#stale = false;
      // If the server is away, the lists stay as they are and the open chat says so.
      if (!document.hidden) await this.#load().catch(() => {});
      this.sidebar.draw();
      await this.page.refresh();
    }
    this.#loading = false;
  }

  /** What is on the screen belongs to one caller, so the page starts anew for any other. */
  async #checkCaller() {
    const me = await request("GET", "me").catch((error) => {
      if (error.status !== 401) throw error;
    });
    if (JSON.stringify(me) !== JSON.stringify(this.me)) location.reload();
  }

  async #load() {
    await this.#checkCaller();
    const sessions = new Map();
    let cursor = "";
    for (let n = 0; n < this.#pages && cursor !== null; n++) {
      const page = await request("GET", "sessions", { query: { limit: PAGE, cursor } });
      for (const info of page.sessions)
        sessions.set(JSON.stringify([info.user, info.session]), info);
      cursor = page.next;
    }
    const { waiting } = await request("GET", "waiting");
    Object.assign(this, {
      sessions: [...sessions.values()],
      hasMore: cursor !== null,
      waits: waiting,
    });
    document.title = waiting.length ? `(${waiting.length}) turnlog` : "turnlog";
  }

  #route() {
    const asked = address();
    const where = { session: asked.get("session"), user: asked.get("user") ?? this.me.user };
    this.page?.close();
    this.page?.node.remove();
    this.page = asked.has("inbox")
      ? new Inbox(this)
      : new Chat(this, asked.has("session") ? where : null);
    document.body.append(this.page.node);
    if (matchMedia("(hover: hover)").matches) this.page.focus(); // a phone would raise its keyboard
    this.sidebar.draw();
    this.refresh();
  }

  #drawer(open) {
    if (document.body.classList.contains("drawer") === open) return;
    document.body.classList.toggle("drawer", open);
    this.page.node.inert = open;
    (open ? this.sidebar.node.querySelector("a") : this.menu).focus();
  }
}

async function signIn() {
  if (address().has("token")) {
    rememberToken(address().get("token"));
    history.replaceState(null, "", location.pathname);
  }
  for (;;) {
    try {
      return await request("GET", "me");
    } catch (refusal) {
      if (refusal.status !== 401) throw refusal;
      rememberToken(await askForToken(refusal.message));
    }
  }
}

document.documentElement.lang = language;
applyTheme();
signIn().then(
  (me) => new Shell(me),
  (refusal) =>
    document.body.append(h("div.blank", { role: "alert" }, h("p", {}, t(refusal.message)))),
);
