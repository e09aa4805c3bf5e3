// The search box and the filters. What they hold is kept in the address.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { go, linkTo } from "../state/address";
import { me } from "../state/caller";
import { Form } from "../ui/Form";
import { statusName } from "../words/names";
import { t } from "../words/translate";

type Name = "q" | "failed" | "user" | "label" | "status" | "reason" | "from" | "to" | "cursor";

export type Filters = Partial<Record<Name, string>>;

const STATUSES = ["running", "waiting", "idle"];
const OUTCOMES = "completed terminal_tool failed cancelled stopped limit max_steps".split(" ");

export function FilterForm({ filters }: { filters: Filters }) {
  const [typed, setTyped] = useState(filters);
  const applied = JSON.stringify(filters);
  useLayoutEffect(() => setTyped(JSON.parse(applied) as Filters), [applied]);

  const apply = (change?: Filters) => go(linkTo("sessions", { ...typed, ...change, cursor: null }));
  const typing = (name: Name) => ({
    value: typed[name] ?? "",
    onInput: (event: { currentTarget: HTMLInputElement }) =>
      setTyped({ ...typed, [name]: event.currentTarget.value }),
  });
  const text = (name: Name, label: string, example?: string) => (
    <Labelled label={label}>
      <input type="text" placeholder={example} {...typing(name)} />
    </Labelled>
  );
  const date = (name: Name, label: string) => (
    <Labelled label={label}>
      <input type="date" {...typing(name)} />
    </Labelled>
  );
  const choice = (name: Name, label: string, values: string[]) => (
    <Labelled label={label}>
      <select
        aria-label={label}
        value={typed[name] ?? ""}
        onChange={(event) => apply({ [name]: event.currentTarget.value })}
      >
        <option value="">{t("Any")}</option>
        {values.map((value) => (
          <option key={value} value={value}>
            {statusName(value)}
          </option>
        ))}
      </select>
    </Labelled>
  );

  return (
    <Form class="filters" onSubmit={apply}>
      <div class="query">
        <input
          type="search"
          aria-label={t("Search")}
          placeholder={t("Words, order numbers or tools")}
          {...typing("q")}
        />
        <button class="primary">{t("Search")}</button>
      </div>
      {me().operator && text("user", t("User"))}
      {me().operator && text("label", t("Label"), t("name:value"))}
      {filters.failed && text("failed", t("Failed tool"))}
      {choice("status", t("Status"), STATUSES)}
      {choice("reason", t("Outcome"), OUTCOMES)}
      {date("from", t("From (UTC)"))}
      {date("to", t("To (UTC)"))}
    </Form>
  );
}

function Labelled({ label, children }: { label: string; children: ComponentChildren }) {
  return (
    <label class="field">
      <span>{label}</span>
      {children}
    </label>
  );
}
