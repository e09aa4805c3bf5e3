// Stands for what is yet to come, and says how far the index that it needs is built.

import { type IndexName, built } from "../state/indexes";
import { t } from "../words/translate";

export function Loading({ index }: { index: IndexName }) {
  const share = built[index].value ?? 1;
  const building = t("Reading all sessions for the first time: {0}%", Math.floor(share * 100));
  return <p class="quiet">{share < 1 ? building : t("Loading…")}</p>;
}
