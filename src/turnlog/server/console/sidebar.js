// The list of sessions, and the ways to a new chat and to the inbox.

import { Session } from "./api.js";
import { arrange, button, h, icon, iconButton, keyed } from "./dom.js";
import { ago, statusWord, t } from "./words.js";

const THEME = "turnlog.theme";

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

/** Switching back to the system's own scheme follows the system again. */
function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, next);
  applyTheme();
}

export class Sidebar {
  #list = h("div.sessions");
  #count = h("span.count");
  #empty = h("p.quiet", {}, t("No sessions yet."));
  #links = keyed(
    (info) => new Session(info).link,
    (info) => h("a", { href: new Session(info).link }),
  );

  constructor(shell) {
    const { me } = (this.shell = shell);
    this.more = button(t("Show more"), () => shell.showMore());
    const logo = h("img", { src: "console/icon.svg", alt: "" });
    const who = me.operator ? `${me.user} · ${t("Operator")}` : me.user;
    const theme = iconButton("theme", t("Light or dark"), switchTheme);
    this.node = h(
      "nav",
      { "aria-label": t("Sessions") },
      h("header", {}, logo, h("b", {}, "turnlog"), h("span", {}, me.agent)),
      h("a", { href: "#" }, icon("plus"), t("New chat")),
      h("a", { href: "#inbox" }, icon("inbox"), t("Inbox"), this.#count),
      h("h2", {}, t("Sessions")),
      this.#list,
      h("footer", {}, icon("person"), h("span", {}, who), theme),
    );
  }

  draw() {
    const { sessions, waits, hasMore } = this.shell;
    const links = this.#links(sessions);
    links.forEach((link, n) => this.#fill(link, sessions[n]));
    arrange(this.#list, links.length ? [...links, hasMore && this.more] : [this.#empty]);
    this.#count.textContent = waits?.length || "";
    for (const link of this.node.querySelectorAll("a")) {
      link.ariaCurrent = link.hash === location.hash ? "page" : null;
    }
  }

  #fill(link, { title, session, user, status, reason, updated_at }) {
    const state = status === "idle" ? reason === "failed" && reason : status;
    const about = [user !== this.shell.me.user && user, ago(updated_at)]
      .filter(Boolean)
      .join(" · ");
    const content = h(
      "div",
      {},
      h("span.name", { dir: "auto" }, title || session),
      h("span.about", {}, about),
      state && h("span.state", { "data-status": state }, statusWord(state)),
    );
    if (!content.isEqualNode(link.firstChild)) link.replaceChildren(content);
  }
}
