// How the agent is doing. Each bar leads to the sessions behind it.

import { get } from "../api/http";
import type { Schemas } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { ageRange } from "../inbox/ages";
import { useInbox } from "../inbox/useInbox";
import { Screen } from "../shell/Screen";
import { linkTo } from "../state/address";
import { now } from "../state/changes";
import { whenBuilt } from "../state/indexes";
import { Figure } from "../ui/Figure";
import { Loading } from "../ui/Loading";
import { Problem } from "../ui/Problem";
import { DAY, count, duration, isoDay, shortDay, spending } from "../words/format";
import { statusName } from "../words/names";
import { t } from "../words/translate";
import { type Bar, Bars, Columns } from "./charts";

type Row = Schemas["ReportRow"];

const PERIODS = [7, 14, 30, 90];
const REFRESH_SECONDS = 30;
const WORST_TOOLS = 6;

export function OverviewScreen({ filters }: { filters: Partial<Record<string, string>> }) {
  const length = PERIODS.find((each) => each === Number(filters.days)) ?? 14;
  const days = Array.from({ length }, (_, n) => isoDay(now.value - (length - 1 - n) * DAY));
  const from = days[0];
  const report = (by: string) => get("/api/report", { by, since: from });
  async function load() {
    await whenBuilt("report");
    return { daily: await report("day"), tools: await report("tool") };
  }
  const { value, failure } = useLoaded(load, from, Math.floor(now.value / REFRESH_SECONDS));
  return (
    <Screen title={t("Overview")}>
      <div class="scroller" tabIndex={-1}>
        <div class="items wide">
          <div class="tabs">
            {PERIODS.map((days) => (
              <a key={days} href={linkTo("overview", { days })} aria-current={days === length}>
                {t("{0} days", days)}
              </a>
            ))}
          </div>
          <Problem failure={failure} />
          {!value && !failure && <Loading index="report" />}
          {value && <Totals total={value.daily.total} />}
          {value && <Charts days={days} {...value} />}
        </div>
      </div>
    </Screen>
  );
}

const costOf = (row: Row) => spending(row.known_cost, row.cost !== null && !row.cut_off_requests);

function Totals({ total }: { total: Row }) {
  const { turns, latency_p50, ratings_up, ratings_down } = total;
  return (
    <div class="figures">
      <Figure label={t("Turns")} value={count(turns)} />
      <Figure label={t("Median time")} value={latency_p50 === null ? "–" : duration(latency_p50)} />
      <Figure label={t("Cost")} value={costOf(total)} />
      <Figure
        label={t("Good and bad ratings")}
        value={`${count(ratings_up)} / ${count(ratings_down)}`}
      />
    </div>
  );
}

function Charts(props: { days: string[]; daily: Schemas["Report"]; tools: Schemas["Report"] }) {
  const { days, daily, tools } = props;
  const from = days[0];
  const rows = new Map(daily.rows.map((row) => [row.group.day, row]));
  const series = (
    read: (row: Row) => number | null,
    write: (n: number, row: Row) => string,
    status: string,
  ) =>
    days.map((day): Bar => {
      const row = rows.get(day);
      const value = row ? read(row) : null;
      const href = linkTo("sessions", { from: day, to: day });
      return {
        label: shortDay(day),
        value: value ?? 0,
        text: row && value !== null ? write(value, row) : t("no turns"),
        href,
        status,
      };
    });

  const outcomes = Object.entries(daily.total.outcomes)
    .toSorted((a, b) => b[1] - a[1])
    .map(([status, value]): Bar => {
      const href = linkTo("sessions", { ...filterFor(status), from });
      return { label: statusName(status), value, text: count(value), href, status };
    });

  const failing = tools.rows
    .filter((row) => row.tool_failures > 0)
    .toSorted((a, b) => b.tool_failures - a.tool_failures)
    .slice(0, WORST_TOOLS)
    .map(({ group: { tool }, tool_failures, tool_calls }): Bar => ({
      label: tool ?? "",
      value: tool_failures,
      text: t("{0} of {1}", count(tool_failures), count(tool_calls)),
      href: linkTo("sessions", { failed: tool, from }),
      status: "error",
    }));

  const { unpriced_requests, cut_off_requests } = daily.total;
  const gaps = [
    unpriced_requests && t("requests with no price: {0}", count(unpriced_requests)),
    cut_off_requests && t("requests cut off: {0}", count(cut_off_requests)),
  ];
  return (
    <div class="charts">
      <Columns title={t("Turns")} note={t("per day")} bars={series((r) => r.turns, count, "ok")} />
      <Bars title={t("Outcomes")} bars={outcomes} />
      <Columns
        title={t("Time of a turn")}
        note={t("95th percentile, without waits")}
        bars={series((row) => row.latency_p95, duration, "running")}
      />
      <Bars title={t("Failing tools")} bars={failing} />
      <Columns
        title={t("Cost")}
        note={gaps.filter(Boolean).join(" · ") || t("per day")}
        bars={series(
          (row) => row.known_cost,
          (_, row) => costOf(row),
          "ok",
        )}
      />
      <Ages />
    </div>
  );
}

function filterFor(outcome: string) {
  if (outcome === "suspended") return { status: "waiting" };
  return outcome === "running" ? { status: outcome } : { reason: outcome };
}

function Ages() {
  const { value } = useInbox({ limit: 1 });
  const bars = value?.ages.map(({ count: waiting, ...ages }): Bar => ({
    label: ageRange(ages.min_age, ages.max_age),
    value: waiting,
    text: count(waiting),
    href: linkTo("inbox", ages),
    status: "waiting",
  }));
  return bars ? <Bars title={t("Age of waits")} note={t("now")} bars={bars} /> : null;
}
