// The search box and the filters. What they hold is kept in the address.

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
  const choice = (name: Name, label: string, values: string[]) => (
    <label class="field">
      <span>{label}</span>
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
    </label>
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
      {me().operator && (
        <>
          <label class="field">
            <span>{t("User")}</span>
            <input type="text" {...typing("user")} />
          </label>
          <label class="field">
            <span>{t("Label")}</span>
            <input type="text" placeholder={t("name:value")} {...typing("label")} />
          </label>
        </>
      )}
      {filters.failed && (
        <label class="field">
          <span>{t("Failed tool")}</span>
          <input type="text" {...typing("failed")} />
        </label>
      )}
      {choice("status", t("Status"), STATUSES)}
      {choice("reason", t("Outcome"), OUTCOMES)}
      <label class="field">
        <span>{t("From (UTC)")}</span>
        <input type="date" {...typing("from")} />
      </label>
      <label class="field">
        <span>{t("To (UTC)")}</span>
        <input type="date" {...typing("to")} />
      </label>
    </Form>
  );
}
