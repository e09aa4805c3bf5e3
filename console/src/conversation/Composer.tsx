// The message box. An operator who has taken over writes in the agent's place.

import { useEffect, useRef } from "preact/hooks";
import { post } from "../api/http";
import { useAction } from "../hooks/useAction";
import { linkToSession } from "../state/address";
import { me } from "../state/caller";
import type { Conversation } from "../state/conversation";
import { enqueue, keepUnsent, refusals, unsent } from "../state/outbox";
import { Form, TextBox } from "../ui/Form";
import { IconButton } from "../ui/Icon";
import { Problem } from "../ui/Problem";
import { actorName } from "../words/names";
import { t } from "../words/translate";

interface Props {
  conversation: Conversation;
  isNew: boolean;
  onSend: () => void;
}

export function Composer({ conversation, isNew, onSend }: Props) {
  const { where } = conversation;
  const link = isNew ? "" : linkToSession(where);
  const box = useRef<HTMLTextAreaElement>(null);
  const stopping = useAction();
  const operator = conversation.operator.value;
  const isReplying = me().operator && operator === me().user;
  const isDisabled = where.user !== me().user && !isReplying;
  const refusal = refusals.value[link];
  useEffect(() => {
    if (isReplying) box.current?.focus();
  }, [isReplying]);

  function send() {
    const text = unsent.value[link]?.trim();
    box.current?.focus();
    if (!text) return;
    const after = conversation.items.value.at(-1)?.at ?? 0;
    enqueue({ ...where, role: isReplying ? "assistant" : "user", text, after });
    keepUnsent(link, "");
    onSend();
  }

  function stop() {
    stopping.run(() => post("/api/sessions/{session}/cancel", where));
    box.current?.focus();
  }

  let placeholder = isDisabled ? t("Take over to reply") : t("Message {0}", me().agent);
  if (isReplying) placeholder = t("Reply in the agent’s place");
  const text = unsent.value[link] ?? "";
  return (
    <footer>
      <Problem failure={stopping.failure ?? (refusal && t("Not sent: {0}", refusal))} />
      {operator !== null && (
        <p class="banner" role="status">
          {t("Taken over by {0}. The agent is silent.", actorName(operator))}
        </p>
      )}
      <Form class="composer" onSubmit={send}>
        <TextBox
          boxRef={box}
          label={t("Message")}
          placeholder={placeholder}
          disabled={isDisabled}
          value={text}
          onChange={(typed) => keepUnsent(link, typed)}
        />
        {conversation.isRunning.value && (
          <IconButton name="stop" label={t("Stop")} onClick={stop} />
        )}
        <IconButton
          name="send"
          label={t("Send")}
          disabled={isDisabled || !text.trim()}
          onClick={send}
        />
      </Form>
      <p class="hint">{t("Enter sends. Shift+Enter adds a line.")}</p>
    </footer>
  );
}
