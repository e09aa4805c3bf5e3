// The console's own words, in English or Chinese. A phrase with no translation does not compile.

import { CHINESE } from "./chinese";

export type Phrase = keyof typeof CHINESE;

export const language = navigator.language.startsWith("zh") ? "zh-CN" : "en";

const SPACE_IN_CHINESE = /(?<=\p{sc=Han}) (?=\p{sc=Han})/gu;

/** The phrase, with the values in place of `{0}`, `{1}` and so on. */
export function t(phrase: Phrase, ...values: (string | number)[]): string {
  const fill = (words: string) =>
    words.replace(/\{(\d)\}/g, (_, place: string) => String(values[Number(place)]));
  return language === "zh-CN" ? fill(CHINESE[phrase]).replace(SPACE_IN_CHINESE, "") : fill(phrase);
}
