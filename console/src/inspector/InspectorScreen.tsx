// One turn: where its time and money went, and what the model saw at each step.

import { useState } from "preact/hooks";
import { get, isSame } from "../api/http";
import type { Schemas, Where } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { Screen } from "../shell/Screen";
import { go, linkToSession } from "../state/address";
import { me } from "../state/caller";
import { latestSessions, versions } from "../state/changes";
import { Badge } from "../ui/Badge";
import { Figure } from "../ui/Figure";
import { IconButton } from "../ui/Icon";
import { Problem } from "../ui/Problem";
import { clock, count, duration, spending } from "../words/format";
import { userName } from "../words/names";
import { t } from "../words/translate";
import { Request } from "./Request";
import { SaveAsTest } from "./SaveAsTest";
import { type Span, Waterfall } from "./Waterfall";

export function InspectorScreen({ where, turn }: { where: Where; turn: number }) {
  const listed = latestSessions.value?.find((info) => isSame(info, where));
  const query = { ...where, turn };
  const load = () => get("/api/sessions/{session}/timeline", query);
  const changes = [listed?.updated_at, versions.subagents.value];
  const { value: timeline, failure } = useLoaded(load, query, ...changes);
  const [choice, setChoice] = useState<Span | null>(null);
  const requests = timeline?.spans.filter((span) => span.request != null) ?? [];
  const isChoice = (span: Span) => span.request === choice?.request && span.child === choice?.child;
  const chosen = requests.find(isChoice) ?? requests[0];

  const step = (name: "back" | "chevron", label: string, to: number) => (
    <IconButton
      name={name}
      label={label}
      disabled={to < 1 || to > (timeline?.turns ?? 0)}
      onClick={() => go(linkToSession(where, to))}
    />
  );
  const tools = (
    <>
      {step("back", t("Previous turn"), turn - 1)}
      {step("chevron", t("Next turn"), turn + 1)}
      {me().operator && <SaveAsTest where={where} />}
    </>
  );
  const subtitle = (
    <a href={linkToSession(where)}>
      {userName(where.user)} · {listed?.title || where.session}
    </a>
  );
  return (
    <Screen class="inspector" title={t("Turn {0}", turn)} subtitle={subtitle} tools={tools}>
      <div class="scroller" tabIndex={-1}>
        <div class="items wide">
          <Problem failure={failure} />
          {timeline && (
            <>
              <Totals timeline={timeline} />
              <section class="panel">
                <header>
                  <h2>{t("Where the time went")}</h2>
                  <span class="quiet">{clock(timeline.start)}</span>
                </header>
                <Waterfall timeline={timeline} chosen={chosen} onChoose={setChoice} />
              </section>
              {chosen && <Request where={where} turn={turn} span={chosen} />}
            </>
          )}
        </div>
      </div>
    </Screen>
  );
}

function Totals({ timeline }: { timeline: Schemas["Timeline"] }) {
  const { status, start, end, input_tokens, output_tokens, cost, cut_off_requests } = timeline;
  return (
    <div class="figures">
      <Figure label={t("Outcome")} value={<Badge status={status} />} />
      <Figure label={t("Time")} value={duration(end - start)} />
      <Figure
        label={t("Tokens in and out")}
        value={`${count(input_tokens)} / ${count(output_tokens)}`}
      />
      {me().operator && <Figure label={t("Cost")} value={spending(cost, !cut_off_requests)} />}
    </div>
  );
}
