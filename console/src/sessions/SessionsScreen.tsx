// Finds sessions by their words, user, labels, status, outcome and date.

import { get } from "../api/http";
import type { Query, SessionInfo } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { useSteady } from "../hooks/useSteady";
import { Screen } from "../shell/Screen";
import { linkTo, linkToSession } from "../state/address";
import { latestSessions } from "../state/changes";
import { whenBuilt } from "../state/indexes";
import { Blank } from "../ui/Blank";
import { Loading } from "../ui/Loading";
import { Pager } from "../ui/Pager";
import { Problem } from "../ui/Problem";
import { Time } from "../ui/Time";
import { DAY, count } from "../words/format";
import { userName } from "../words/names";
import { t } from "../words/translate";
import { FilterForm, type Filters } from "./FilterForm";
import { Standing } from "./Standing";

const PAGE = 50;

/** `to` names the last day, where the API takes the time at which that day is over. */
async function find({ q = "", failed, user, label, status, reason, from, to, cursor }: Filters) {
  const query = {
    ...({ status, reason } as Query<"get", "/api/sessions">),
    user,
    label: label?.split(",").flatMap((each) => each.trim() || []),
    since: from,
    until: to && String(Date.parse(to) / 1000 + DAY),
    cursor,
    limit: PAGE,
  };
  if (!q.trim() && !failed) return get("/api/sessions", query);
  await whenBuilt("search");
  return get("/api/search", { ...query, q, failed_tool: failed });
}

export function SessionsScreen({ filters }: { filters: Filters }) {
  const { value: page, failure } = useLoaded(() => find(filters), filters, latestSessions.value);
  return (
    <Screen title={t("Sessions")}>
      <div class="scroller" tabIndex={-1}>
        <div class="items wide">
          <FilterForm filters={filters} />
          <Problem failure={failure} />
          {!page && !failure && <Loading index="search" />}
          {page?.sessions.length === 0 && <Blank icon="search" title={t("No session matches.")} />}
          {page && <Rows key={JSON.stringify(filters)} sessions={page.sessions} />}
          <Pager
            cursor={filters.cursor}
            next={page?.next}
            linkTo={(cursor) => linkTo("sessions", { ...filters, cursor })}
          />
        </div>
      </div>
    </Screen>
  );
}

function Rows({ sessions }: { sessions: SessionInfo[] }) {
  const [shown, handlers] = useSteady(sessions, linkToSession);
  return (
    <ul class="results" {...handlers}>
      {shown.map((info) => (
        <li key={linkToSession(info)}>
          <a href={linkToSession(info)}>
            <span class="name" dir="auto">
              {info.title || info.session}
            </span>
            <Standing info={info} />
            <span class="about">
              {userName(info.user)} · {t("Turns: {0}", count(info.turns))}
              {Object.entries(info.labels ?? {})
                .filter(([name]) => !name.startsWith("turnlog."))
                .map(([name, value]) => (
                  <span key={name} class="label">
                    {name}:{value}
                  </span>
                ))}
            </span>
            <Time at={info.updated_at} />
          </a>
        </li>
      ))}
    </ul>
  );
}
