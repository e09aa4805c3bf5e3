// A turn's spans along a time axis.

import type { Schemas } from "../api/types";
import { count, dollars, duration } from "../words/format";
import { statusName } from "../words/names";
import { t } from "../words/translate";

export type Span = Schemas["Span"];

const NAMES: Partial<Record<Span["kind"], string>> = {
  model: t("Model"),
  attempt: t("Failed request"),
  backoff: t("Pause before retrying"),
  wait: t("Waiting for a person"),
  other: t("Other work"),
};

interface Props {
  timeline: Schemas["Timeline"];
  /** With this, a request to the model can be chosen. */
  onChoose?: (span: Span) => void;
  chosen?: Span;
}

export function Waterfall({ timeline: { spans, start, end }, onChoose, chosen }: Props) {
  const share = (seconds: number) => Math.min(Math.max(seconds / (end - start || 1), 0), 1);
  return (
    <ol class="waterfall">
      {spans.map((span, place) => {
        const name = NAMES[span.kind] ?? <code>{span.name}</code>;
        const style = {
          "--depth": span.depth ?? 0,
          "--from": share(span.start - start),
          "--size": share(span.end - span.start),
        };
        return (
          <li
            key={place}
            data-kind={span.kind}
            data-status={span.status || undefined}
            style={style}
          >
            <span class="name" title={span.name}>
              {onChoose && span.request != null ? (
                <button type="button" aria-pressed={span === chosen} onClick={() => onChoose(span)}>
                  {name}
                </button>
              ) : (
                name
              )}
              <span class="detail">{detailOf(span)}</span>
            </span>
            <span class="time">{duration(span.end - span.start)}</span>
            <div class="track">
              <i />
            </div>
          </li>
        );
      })}
    </ol>
  );
}

function detailOf({ kind, name, status, usage, cost }: Span): string {
  const facts = [
    kind === "wait" && name,
    kind !== "wait" && status && statusName(status),
    usage && t("{0} in · {1} out", count(usage.input_tokens), count(usage.output_tokens)),
    cost != null && dollars(cost),
  ];
  return facts.filter(Boolean).join(" · ");
}
