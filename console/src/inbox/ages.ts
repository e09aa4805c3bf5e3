// The names of the age groups of the inbox.

import { duration } from "../words/format";
import { t } from "../words/translate";

export function ageRange(least: number, most?: number | null): string {
  if (!most) return t("Over {0}", duration(least));
  return least ? `${duration(least)} – ${duration(most)}` : t("Under {0}", duration(most));
}
