// The two questions that the console asks in a modal dialog.

import { button, h } from "./dom.js";
import { t } from "./words.js";

/** Resolves to whether the dialog's form was submitted. */
function ask(label, ...content) {
  return new Promise((resolve) => {
    const onsubmit = (event) => {
      event.preventDefault();
      dialog.close("yes");
    };
    const onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    const form = h("form", { onsubmit }, h("h2", {}, label), content);
    const dialog = h("dialog", { "aria-label": label, onclose }, form);
    document.body.appendChild(dialog).showModal();
  });
}

export function confirm(question, verb) {
  const cancel = button(t("Cancel"), () => cancel.closest("dialog").close());
  return ask(question, h("div.row", {}, cancel, h("button.danger", {}, verb)));
}

export async function askForToken(problem) {
  const props = { type: "password", required: true, pattern: " *[!-~]+ *" };
  const input = h("input", { ...props, "aria-label": t("Access token") });
  const submit = h("div.row", {}, h("button.primary", {}, t("Sign in")));
  const isGiven = await ask(t("Access token"), h("p.quiet", {}, problem), input, submit);
  return isGiven ? input.value : "";
}
