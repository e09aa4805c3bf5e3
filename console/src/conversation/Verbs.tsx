// What can be done with a whole session: take it over, hand it back, copy it or delete it.

import { useState } from "preact/hooks";
import { post, remove } from "../api/http";
import { useAction } from "../hooks/useAction";
import { go, linkToSession } from "../state/address";
import { me } from "../state/caller";
import type { Conversation } from "../state/conversation";
import { Confirm } from "../ui/Dialog";
import { Icon, IconButton } from "../ui/Icon";
import { Problem } from "../ui/Problem";
import { otherName, userName } from "../words/names";
import { t } from "../words/translate";

export function Verbs({ conversation, title }: { conversation: Conversation; title: string }) {
  const { where } = conversation;
  const [allowed, operator] = [conversation.allowed.value, conversation.operator.value];
  const [question, setQuestion] = useState<"delete" | "replace" | null>(null);
  const action = useAction();
  const isHolder = operator === me().user;

  const takeOver = (force: boolean) => post("/api/sessions/{session}/takeover", where, { force });

  function handOver() {
    if (isHolder) action.run(() => post("/api/sessions/{session}/handback", where));
    else if (operator === null) action.run(() => takeOver(false));
    else setQuestion("replace");
  }

  async function fork() {
    const { session } = await post("/api/sessions/{session}/fork", where);
    go(linkToSession({ ...where, session }));
  }

  async function erase() {
    await post("/api/sessions/{session}/cancel", where);
    await remove("/api/sessions/{session}", where);
    go("");
  }

  const onClose = () => setQuestion(null);
  return (
    <>
      <Problem failure={action.failure} />
      {me().operator && (
        <button type="button" class="handover" aria-disabled={action.isBusy} onClick={handOver}>
          <Icon name="person" />
          <span>{isHolder ? t("Hand back") : t("Take over")}</span>
        </button>
      )}
      {allowed.includes("fork") && (
        <IconButton name="fork" label={t("Make a copy")} onClick={() => action.run(fork)} />
      )}
      {allowed.includes("delete") && (
        <IconButton name="trash" label={t("Delete")} onClick={() => setQuestion("delete")} />
      )}
      {question === "delete" && (
        <Confirm
          title={t("Delete this conversation?")}
          verb={t("Delete")}
          act={erase}
          onClose={onClose}
        >
          <blockquote dir="auto">
            {title.slice(0, 120)}
            <small>
              {userName(where.user)} · {where.session}
            </small>
          </blockquote>
          <p class="quiet">{t("Its messages and notes are removed for good.")}</p>
        </Confirm>
      )}
      {question === "replace" && operator !== null && (
        <Confirm
          title={t("Take over from {0}?", otherName(operator))}
          verb={t("Take over")}
          kind="primary"
          act={() => takeOver(true)}
          onClose={onClose}
        >
          <p class="quiet">{t("They are talking with this customer, and will have to stop.")}</p>
        </Confirm>
      )}
    </>
  );
}
