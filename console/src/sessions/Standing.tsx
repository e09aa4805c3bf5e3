// Where a listed session stands.

import type { SessionInfo } from "../api/types";
import { Badge } from "../ui/Badge";
import { actorName } from "../words/names";
import { t } from "../words/translate";

/** If it `isBrief`, it shows only what may need attention. */
export function Standing({ info, isBrief }: { info: SessionInfo; isBrief?: boolean }) {
  if (info.operator) return <Badge status="held" label={t("with {0}", actorName(info.operator))} />;
  if (info.status !== "idle") return <Badge status={info.status} />;
  if (info.labels?.["turnlog.unresolved"]) return <Badge status="unknown" />;
  if (isBrief && info.reason !== "failed") return null;
  return <Badge status={info.reason ?? "idle"} />;
}
