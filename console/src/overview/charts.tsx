// Bar charts in which every bar is a link, so the keyboard and a screen reader reach each one.

import type { ComponentChildren } from "preact";
import { t } from "../words/translate";

export interface Bar {
  label: string;
  value: number;
  /** The value in words. */
  text: string;
  href: string;
  status?: string;
}

interface Props {
  title: string;
  note?: string;
  bars: Bar[];
}

const greatest = (bars: Bar[]) => bars.toSorted((a, b) => b.value - a.value)[0];
const sizeOf = (bar: Bar, top?: Bar) => ({ "--size": bar.value / (top?.value || 1) });

/** A series over time. */
export function Columns({ bars, ...props }: Props) {
  const top = greatest(bars);
  return (
    <Chart {...props} isEmpty={!top?.value}>
      <p class="axis">{top?.text}</p>
      <div class="columns">
        {bars.map((bar) => (
          <a
            key={bar.label}
            href={bar.href}
            title={`${bar.label}: ${bar.text}`}
            aria-label={`${bar.label}: ${bar.text}`}
            data-status={bar.status}
          >
            <i style={sizeOf(bar, top)} />
          </a>
        ))}
      </div>
      <p class="axis">
        <span>{bars[0]?.label}</span>
        <span>{bars.at(-1)?.label}</span>
      </p>
    </Chart>
  );
}

/** Named amounts. */
export function Bars({ bars, ...props }: Props) {
  const top = greatest(bars);
  return (
    <Chart {...props} isEmpty={!top?.value}>
      {bars.map((bar) => (
        <a key={bar.label} class="amount" href={bar.href} data-status={bar.status}>
          <span>{bar.label}</span>
          <span class="track">
            <i style={sizeOf(bar, top)} />
          </span>
          <b>{bar.text}</b>
        </a>
      ))}
    </Chart>
  );
}

function Chart(props: Omit<Props, "bars"> & { isEmpty: boolean; children: ComponentChildren }) {
  return (
    <section class="panel chart" aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        <span class="quiet">{props.note}</span>
      </header>
      {props.isEmpty ? <p class="quiet">{t("None.")}</p> : props.children}
    </section>
  );
}
