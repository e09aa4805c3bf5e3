// Beside the conversation: the operators' notes, and the turns, of which the latest is drawn.

import { get } from "../api/http";
import type { ItemOf, Where } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { Waterfall } from "../inspector/Waterfall";
import { linkToSession } from "../state/address";
import { me } from "../state/caller";
import { versions } from "../state/changes";
import type { Conversation } from "../state/conversation";
import { Badge } from "../ui/Badge";
import { clock, count, duration } from "../words/format";
import { t } from "../words/translate";
import { Notes } from "./Notes";

export function Details({ conversation }: { conversation: Conversation }) {
  const { where, phase, isRunning } = conversation;
  const items = conversation.items.value;
  const starts = items.filter((item) => item.type === "item.start" && item.cause === "start");
  const ends = new Map(items.filter((item) => item.type === "item.end").map((e) => [e.turn, e]));
  return (
    <aside class="details" aria-label={t("Notes and turns")}>
      {me().operator && phase.value === "open" && <Notes where={where} />}
      {starts.length === 0 && (
        <p class="quiet">{t("Each turn’s calls, times and tokens appear here.")}</p>
      )}
      {starts.toReversed().map(({ id, at, turn }, place) => {
        const isOpen = place === 0 && (isRunning.value || !ends.has(turn));
        const end = isOpen ? undefined : ends.get(turn);
        const status = end?.result.reason ?? (isRunning.value ? "running" : "waiting");
        return (
          <section key={id} class="turn">
            <header>
              <h2>
                <a href={linkToSession(where, turn ?? 0)}>{t("Turn {0}", turn ?? 0)}</a>
              </h2>
              <Badge status={status} />
            </header>
            <p class="totals">
              <span>{clock(at)}</span>
              {end && <span>{totalsOf(at, end)}</span>}
            </p>
            {place === 0 && <Latest where={where} turn={turn} items={items} />}
          </section>
        );
      })}
    </aside>
  );
}

function totalsOf(start: number, { at, result: { usage } }: ItemOf<"end">): string {
  const tokens = (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
  return `${duration(at - start)} · ${t("{0} tokens", count(tokens))}`;
}

function Latest({ where, turn, items }: { where: Where; turn: number | null; items: unknown }) {
  const query = { ...where, turn };
  const load = () => get("/api/sessions/{session}/timeline", query);
  const { value } = useLoaded(load, query, items, versions.subagents.value);
  return value ? <Waterfall timeline={value} /> : null;
}
