// The page of everything that waits, in any session.

import { Session } from "./api.js";
import { arrange, h, icon, keyed } from "./dom.js";
import { waitCard, waitKey } from "./waits.js";
import { t } from "./words.js";

export class Inbox {
  #items = h("div.items");
  #scroller = h("div.scroller", { tabindex: -1 }, this.#items);
  #empty = h(
    "div.blank",
    {},
    icon("inbox"),
    h("h2", {}, t("Nothing is waiting.")),
    h("p", {}, t("Approvals and external calls appear here.")),
  );

  constructor(shell) {
    this.shell = shell;
    const head = h("header.bar", {}, shell.menu, h("hgroup", {}, h("h1", {}, t("Inbox"))));
    this.node = h("main.waiting", {}, head, this.#scroller);
    this.refresh();
  }

  focus() {
    this.#scroller.focus();
  }

  /** The longest wait comes first, so a new one never moves a button from under the pointer. */
  refresh() {
    const waits = this.shell.waits?.toSorted((a, b) => a.created_at - b.created_at);
    arrange(this.#items, waits?.length === 0 ? [this.#empty] : this.#cards(waits ?? []));
  }

  close() {}

  #cards = keyed(waitKey, (wait) => {
    const isIts = ({ user, session }) => user === wait.user && session === wait.session;
    const title = this.shell.sessions.find(isIts)?.title || wait.session;
    const source = h("a", { href: new Session(wait).link }, `${wait.user} · ${title}`);
    return waitCard(wait, { source, onAnswered: () => (this.focus(), this.shell.refresh()) });
  });
}
