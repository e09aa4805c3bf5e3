// The part of the screen that scrolls: what has been said, what is being said, and what is unsent.

import { post } from "../api/http";
import { useAction } from "../hooks/useAction";
import { Markdown } from "../markdown/Markdown";
import { me } from "../state/caller";
import type { Conversation } from "../state/conversation";
import { stillOutgoing } from "../state/outbox";
import { Blank } from "../ui/Blank";
import { Problem } from "../ui/Problem";
import { t } from "../words/translate";
import { Items } from "./Items";
import { Aside, Said } from "./Message";
import { StickyScroller } from "./StickyScroller";
import { Unknowns } from "./Unknowns";

export function Thread({ conversation }: { conversation: Conversation }) {
  const { where, items, phase, failure, operator } = conversation;
  const action = useAction();
  const outgoing = stillOutgoing(where, items.value);
  const last = items.value.findLast((item) => ["item.start", "item.end"].includes(item.type));
  const hasFailed = last?.type === "item.end" && last.result.reason === "failed";
  return (
    <StickyScroller beginsAt={conversation.before.value} endsAt={outgoing.at(-1)?.key}>
      {conversation.before.value !== null && (
        <button
          type="button"
          class="earlier"
          onClick={() => action.run(() => conversation.showEarlier())}
        >
          {t("Show earlier messages")}
        </button>
      )}
      {phase.value === "new" && !outgoing.length && (
        <Blank
          title={t("Talk to {0}", me().agent)}
          text={t("Every message, call and approval is kept in the session’s log.")}
        />
      )}
      {phase.value === "missing" && !outgoing.length && !failure.value && (
        <Blank icon="trash" title={t("This conversation does not exist, or has been deleted.")} />
      )}
      <Items where={where} items={items.value} operator={operator.value} />
      {me().operator && phase.value === "open" && <Unknowns where={where} items={items.value} />}
      {hasFailed && operator.value === null && (
        <button
          type="button"
          onClick={() => action.run(() => post("/api/sessions/{session}/continue", where))}
        >
          {t("Try again")}
        </button>
      )}
      <Problem failure={action.failure ?? failure.value} />
      <Drafts conversation={conversation} />
      {outgoing.map(({ key, role, text, isStored }) => (
        <article key={key} class={`message outgoing ${role === "user" ? "user" : "agent human"}`}>
          <Said text={text} />
          {!isStored && <small>{t("Sending…")}</small>}
        </article>
      ))}
    </StickyScroller>
  );
}

function Drafts({ conversation: { drafts, isRunning } }: { conversation: Conversation }) {
  if (isRunning.value && !drafts.value.length) {
    return (
      <div class="working" role="img" aria-label={t("Working")}>
        <i />
        <i />
        <i />
      </div>
    );
  }
  return drafts.value.map(({ id, text, thinking }) => [
    thinking && <Aside key={`${id} thinking`} label={t("Reasoning")} text={thinking} open />,
    text && (
      <article key={id} class="message agent draft" aria-busy>
        <Markdown text={text} />
      </article>
    ),
  ]);
}
