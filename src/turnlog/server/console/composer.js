// The message box.

import { randomId } from "./api.js";
import { h, iconButton, isEnter } from "./dom.js";
import { t } from "./words.js";

export class Composer {
  #failed = null;

  /** `deliver(text, key)` resolves to whether the text was taken. `draftKey` keeps it over a reload. */
  constructor({ deliver, stop, draftKey }) {
    Object.assign(this, { deliver, draftKey });
    const onkeydown = (event) => {
      if (!isEnter(event)) return;
      event.preventDefault();
      this.#send();
    };
    const oninput = () => this.#changed();
    const props = { rows: 1, dir: "auto", enterkeyhint: "send", "aria-label": t("Message") };
    this.box = h("textarea", { ...props, onkeydown, oninput }, sessionStorage.getItem(draftKey));
    this.stop = iconButton("stop", t("Stop"), () => (stop(), this.box.focus()));
    this.send = iconButton("send", t("Send"), () => (this.#send(), this.box.focus()));
    this.node = h("div.composer", {}, this.box, this.stop, this.send);
  }

  draw({ placeholder, disabled, running }) {
    Object.assign(this.box, { placeholder, disabled });
    this.stop.hidden = !running;
    this.#fit();
  }

  async #send() {
    const text = this.box.value.trim();
    if (!text) return;
    // Sending again what may have arrived uses the same key, so it is never stored twice.
    const key = this.#failed?.text === text ? this.#failed.key : randomId();
    this.box.value = "";
    this.#failed = null;
    this.#changed();
    if (await this.deliver(text, key)) return;
    this.#failed = { text, key };
    this.box.value = [text, this.box.value].filter(Boolean).join("\n");
    this.#changed();
  }

  #changed() {
    sessionStorage.setItem(this.draftKey, this.box.value);
    this.#fit();
  }

  #fit() {
    this.send.disabled = !this.box.value.trim();
    this.box.style.height = "auto";
    if (this.box.value) this.box.style.height = `${this.box.scrollHeight}px`;
  }
}
