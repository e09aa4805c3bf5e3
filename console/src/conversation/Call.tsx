// A tool call: one line, which unfolds to its arguments, any edit, and its result.

import { post } from "../api/http";
import type { ItemOf, Where } from "../api/types";
import { useAction } from "../hooks/useAction";
import { Badge } from "../ui/Badge";
import { Fold } from "../ui/Fold";
import { Problem } from "../ui/Problem";
import { Value } from "../ui/Value";
import { answered } from "../waits/outcome";
import { duration, literal } from "../words/format";
import { t } from "../words/translate";
import { Attachment } from "./Attachment";

interface Props {
  item: ItemOf<"call">;
  waits: ItemOf<"wait">[];
  where: Where;
  /** Its sub-agent has a call that waits. */
  waitsBelow: boolean;
}

export function Call({ item, waits, where, waitsBelow }: Props) {
  const { name, args, result, started_at, settled_at } = item;
  const isWaiting = waitsBelow || waits.some((each) => each.status === "open");
  const answers = waits.flatMap(({ answer }) => answer ?? []);
  const edits = answers.map((answer) => (answer.type === "approve" ? answer.args : null));
  const edited = result?.edited_args ?? edits.findLast(Boolean);
  const gist = Object.values(edited ?? args ?? {}).map((value) => literal(value, 0));
  const summary = (
    <>
      <code>{name}</code>
      <span class="gist">{gist.join(", ").slice(0, 200)}</span>
      {item.background && <span class="remark">{t("in the background")}</span>}
      {edited && <span class="remark">{t("edited")}</span>}
      {result?.partial && <span class="remark">{t("what it had done stands")}</span>}
      {result?.may_have_run && <span class="remark">{t("it may have run")}</span>}
      {answers.length > 0 && <span class="by">{answers.map(answered).join(" · ")}</span>}
      {started_at && settled_at && <span class="time">{duration(settled_at - started_at)}</span>}
      <Badge status={result?.status ?? (isWaiting ? "waiting" : "running")} />
    </>
  );
  return (
    <Fold kind="call" summary={summary} open={item.terminal && Boolean(edited)}>
      <div class="parts">
        <Part label={edited ? t("The agent asked for") : t("Arguments")} value={args} />
        <Part label={t("Changed to")} value={edited} />
        <Part label={t("Decisions")} value={answers.map(answered).join("\n") || null} />
        <Part label={t("Result")} value={result?.output} />
        <Part label={t("Reason")} value={result?.reason} />
        {result?.media?.map((media, place) => (
          <Attachment key={place} media={media} />
        ))}
        {(result?.withheld || !args) && <p class="quiet">{t("The details are hidden.")}</p>}
        {item.background && !result && <Cancel where={where} call={item.call_id} />}
      </div>
    </Fold>
  );
}

function Cancel({ where, call }: { where: Where; call: string }) {
  const action = useAction();
  const cancel = () => post("/api/sessions/{session}/cancel", { ...where, call });
  return (
    <div class="row">
      <button type="button" onClick={() => action.run(cancel)}>
        {t("Stop this call")}
      </button>
      <Problem failure={action.failure} />
    </div>
  );
}

function Part({ label, value }: { label: string; value: unknown }) {
  if (value == null || literal(value) === "{}") return null;
  return (
    <>
      <h3>{label}</h3>
      <Value value={value} />
    </>
  );
}
