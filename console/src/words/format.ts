// How the console writes numbers, times and values.

import { now } from "../state/changes";
import { language, t } from "./translate";

export const DAY = 86_400;

const clocks = new Intl.DateTimeFormat(language, { dateStyle: "medium", timeStyle: "short" });
const days = new Intl.DateTimeFormat(language, { month: "short", day: "numeric", timeZone: "UTC" });
const spans = new Intl.RelativeTimeFormat(language, { style: "narrow" });
const UNITS = [
  ["day", DAY],
  ["hour", 3600],
  ["minute", 60],
] as const;

export const count = (number = 0) => number.toLocaleString(language);
export const clock = (at: number) => clocks.format(at * 1000);
export const shortDay = (day: string) => days.format(new Date(day));
export const isoDay = (at: number) => new Date(at * 1000).toISOString().slice(0, 10);

export function dollars(amount: number): string {
  const digits = amount > 0 && amount < 0.1 ? 4 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${amount.toLocaleString(language, options)}`;
}

/** A cost of which a part may be missing, since a request had no price or was cut off. */
export function spending(known: number | null, isWhole: boolean): string {
  if (known !== null && isWhole) return dollars(known);
  return known ? t("At least {0}", dollars(known)) : t("Unknown");
}

export function duration(seconds: number): string {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return t("{0} min", Math.round(seconds / 60));
  const rounded = (size: number) => Number((seconds / size).toFixed(1));
  return seconds < DAY ? t("{0} h", rounded(3600)) : t("{0} d", rounded(DAY));
}

/** How long ago a time was, or how soon it is. It keeps itself up to date. */
export function relative(at: number): string {
  const seconds = at - now.value;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return unit ? spans.format(Math.trunc(seconds / size), unit) : t("now");
}

/** A value to read before approving it. Characters that would hide or reorder text are spelt out. */
export function literal(value: unknown, indent = 2): string {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);
  const spelt = (char: string) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]/g, spelt);
}
