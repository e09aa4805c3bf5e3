// The card of a call that waits: approve, edit, deny or provide.

import { Session, parse } from "./api.js";
import { button, h, isEnter } from "./dom.js";
import { clock, literal, t } from "./words.js";

export const waitKey = (wait) =>
  JSON.stringify([wait.user, wait.session, wait.id, wait.created_at]);

const DOUBLE_CLICK_MS = 700;
let aiming = 0;

/** A click answers only the call that it was aimed at, whatever then slides under the pointer. */
function aim(event) {
  if (!event.detail || !event.target.closest("button")) return; // the keyboard, or a field
  if (event.detail > 1) return event.stopPropagation();
  document.querySelector(".aimed")?.classList.remove("aimed");
  event.currentTarget.classList.add("aimed");
  document.body.classList.add("aiming");
  clearTimeout(aiming);
  aiming = setTimeout(() => document.body.classList.remove("aiming"), DOUBLE_CLICK_MS);
}

export function waitCard(wait, { source, onAnswered }) {
  const title = t(wait.kind === "approval" ? "Needs approval" : "Needs a result");
  const name = [...wait.path, wait.name].join(" › ");
  const args = Object.entries(wait.args).map(([key, value]) => [
    h("dt", {}, literal(key)),
    h("dd", {}, literal(value)),
  ]);
  const whose = wait.role ? t("Waiting for: {}", wait.role) : t("Waiting for an operator.");
  const card = h(
    "section.wait",
    { "aria-label": `${title}: ${name}` },
    h("header", {}, h("span.kind", {}, title), h("code", {}, name), source),
    wait.role && wait.answerable && h("p.quiet", {}, t("Role: {}", wait.role)),
    wait.reason && h("p", { dir: "auto" }, wait.reason),
    args.length > 0 && h("dl", {}, args),
    wait.answerable ? controls(wait, onAnswered) : h("p.quiet", {}, whose),
    wait.expires_at && h("p.quiet", {}, t("Expires {}", clock(wait.expires_at))),
  );
  card.addEventListener("click", aim, { capture: true });
  return card;
}

function controls(wait, onAnswered) {
  const panel = h("fieldset");
  const problem = h("p.problem", { role: "alert" });
  const row = (...children) => h("div.row", {}, children);

  function show(...nodes) {
    const hadFocus = panel.contains(document.activeElement);
    panel.replaceChildren(...nodes);
    problem.textContent = "";
    if (!hadFocus) return;
    panel.querySelector("textarea, button").focus();
    panel.scrollIntoView({ block: "nearest" });
  }

  const submit = (fields) => async () => {
    const focused = document.activeElement;
    try {
      const answer = { id: wait.id, ...fields() };
      panel.disabled = true;
      await new Session(wait).post("/answers", { answers: [answer] });
      onAnswered();
    } catch (error) {
      const isSyntax = error instanceof SyntaxError;
      problem.textContent = isSyntax ? t("That is not JSON: {}", error.message) : t(error.message);
      panel.disabled = false;
      focused.focus();
    }
  };

  function field(label, onEnter, text = "") {
    const onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) start();
      if (!onEnter || !isEnter(event)) return;
      event.preventDefault();
      onEnter();
    };
    const rows = Math.min(text.split("\n").length, 12);
    return h("textarea", { "aria-label": t(label), placeholder: t(label), rows, onkeydown }, text);
  }

  function edit() {
    const box = field("Arguments", null, literal(wait.args));
    box.className = "code";
    const approve = submit(() => ({ type: "approve", args: parse(box.value) ?? {} }));
    show(box, row(button(t("Approve with edits"), approve, "primary"), button(t("Cancel"), start)));
  }

  function deny() {
    const refuse = submit(() => ({ type: "deny", reason: box.value.trim() || null }));
    const box = field("Reason (optional)", refuse);
    show(box, row(button(t("Deny"), refuse, "danger"), button(t("Cancel"), start)));
  }

  function provide() {
    const [json, error] = [0, 1].map(() => h("input", { type: "checkbox" }));
    const output = () => (json.checked ? parse(box.value) : box.value);
    const give = submit(() => ({ type: "provide", output: output(), error: error.checked }));
    const box = field("Result", give);
    const options = [h("label", {}, json, "JSON"), h("label", {}, error, t("Error"))];
    show(box, row(button(t("Provide"), give, "primary"), button(t("Deny"), deny), options));
  }

  function start() {
    if (wait.kind === "external") return provide();
    const approve = button(
      t("Approve"),
      submit(() => ({ type: "approve" })),
      "primary",
    );
    show(row(approve, wait.editable && button(t("Edit"), edit), button(t("Deny"), deny)));
  }

  start();
  return [panel, problem];
}
