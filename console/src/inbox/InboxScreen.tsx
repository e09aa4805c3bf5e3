// All that needs a person, oldest first.

import { useRef, useState } from "preact/hooks";
import type { Schemas } from "../api/types";
import { steadied } from "../hooks/useSteady";
import { Screen, focusScreen } from "../shell/Screen";
import { linkTo, linkToSession } from "../state/address";
import { Blank } from "../ui/Blank";
import { Pager } from "../ui/Pager";
import { Problem } from "../ui/Problem";
import { count } from "../words/format";
import { KIND_NAMES } from "../words/names";
import { t } from "../words/translate";
import { InboxCard } from "./InboxCard";
import { ageRange } from "./ages";
import { useInbox } from "./useInbox";

type Item = Schemas["InboxItem"];
type Kind = Item["kind"];

const keyOf = (item: Item) => `${linkToSession(item)} ${item.id} ${item.kind}`;
const numberOf = (text?: string) => (text ? Number(text) : undefined);

export function InboxScreen({ filters }: { filters: Partial<Record<string, string>> }) {
  const { cursor } = filters;
  const kind = filters.kind as Kind | undefined;
  const ages = { min_age: numberOf(filters.min_age), max_age: numberOf(filters.max_age) };
  const query = { kind, cursor, ...ages };
  const { value: page, failure } = useInbox({ ...query, partial: true });
  const whole = page?.version ? page : undefined;
  const [clearings, setClearings] = useState(0);

  // What is done stays in its place until it is cleared, and what is new goes at the end.
  const view = JSON.stringify([query, clearings]);
  const shown = useRef({ view, items: [] as Item[] });
  const earlier = shown.current.view === view ? shown.current.items : [];
  const items = steadied(earlier, page?.items ?? [], keyOf);
  shown.current = { view, items };
  const listed = new Set(page?.items.map(keyOf));

  const tools = items.length > listed.size && (
    <button
      type="button"
      onClick={() => {
        setClearings(clearings + 1);
        focusScreen();
      }}
    >
      {t("Clear finished")}
    </button>
  );
  let subtitle = page ? t("The oldest waits. The rest is being gathered…") : t("Loading…");
  if (whole) subtitle = t("{0} waiting, oldest first", count(whole.total));
  return (
    <Screen class="inbox" title={t("Inbox")} subtitle={subtitle} tools={tools}>
      <div class="scroller" tabIndex={-1} key={JSON.stringify(query)}>
        <div class="items">
          <div class="tabs">
            <a href={linkTo("inbox")} aria-current={!kind && ages.min_age === undefined}>
              {t("All")}
            </a>
            {ages.min_age !== undefined && (
              <a href={linkTo("inbox", ages)} aria-current>
                {ageRange(ages.min_age, ages.max_age)}
              </a>
            )}
            {Object.entries(KIND_NAMES).map(([each, name]) => (
              <a key={each} href={linkTo("inbox", { kind: each })} aria-current={each === kind}>
                {name} <b>{whole && count(whole.kinds[each])}</b>
              </a>
            ))}
          </div>
          {items.map((item) => (
            <InboxCard key={keyOf(item)} item={item} isListed={listed.has(keyOf(item))} />
          ))}
          {whole && !items.length && (
            <Blank
              icon="inbox"
              title={t("Nothing is waiting.")}
              text={t("Approvals, questions and customers who wait for a person appear here.")}
            />
          )}
          <Problem failure={failure} />
          <Pager
            cursor={cursor}
            next={page?.next}
            linkTo={(cursor) => linkTo("inbox", { ...query, cursor })}
          />
        </div>
      </div>
    </Screen>
  );
}
