// The screen of one session: its conversation, the message box, and its notes and turns beside it.

import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { isSame } from "../api/http";
import { randomId } from "../api/json";
import type { Where } from "../api/types";
import { Screen } from "../shell/Screen";
import { address, linkToSession, replaceAddress } from "../state/address";
import { me } from "../state/caller";
import { latestSessions } from "../state/changes";
import { Conversation } from "../state/conversation";
import { outbox } from "../state/outbox";
import { IconButton } from "../ui/Icon";
import { userName } from "../words/names";
import { t } from "../words/translate";
import { Composer } from "./Composer";
import { Details } from "./Details";
import { Thread } from "./Thread";
import { Verbs } from "./Verbs";

/** With no `where`, it is a new chat, whose session is made by its first message. */
export function ConversationScreen({ where }: { where: Where | null }) {
  const visit = address.value;
  const fresh = useRef({ visit, where: newSession() });
  if (!where && fresh.current.visit !== visit) fresh.current = { visit, where: newSession() };
  const { user, session } = where ?? fresh.current.where;
  const conversation = useMemo(() => new Conversation({ user, session }), [user, session]);
  const key = linkToSession(conversation.where);
  return <Chat key={key} conversation={conversation} isNew={!where} />;
}

const newSession = () => ({ user: me().user, session: `session_${randomId()}` });

function Chat({ conversation, isNew }: { conversation: Conversation; isNew: boolean }) {
  const { where } = conversation;
  const listed = latestSessions.value?.find((info) => isSame(info, where));
  useOpening(conversation, isNew, listed?.created_at);
  const [showsDetails, setShowsDetails] = useState(() => matchMedia("(width > 1180px)").matches);

  const first = conversation.items.value.find(
    (item) => item.type === "item.message" && item.role === "user",
  );
  const opening = first?.type === "item.message" && !conversation.before.value && first.text;
  const title = isNew ? t("New chat") : listed?.title || opening || where.session;
  const tools = (
    <>
      {conversation.phase.value === "open" && <Verbs conversation={conversation} title={title} />}
      <IconButton
        name="timeline"
        label={t("Notes and turns")}
        pressed={showsDetails}
        onClick={() => setShowsDetails(!showsDetails)}
      />
    </>
  );
  return (
    <Screen
      class={showsDetails ? "chat detailed" : "chat"}
      title={title.slice(0, 120)}
      subtitle={!isNew && `${userName(where.user)} · ${where.session}`}
      tools={tools}
    >
      <div class="talk">
        <Thread conversation={conversation} />
        <Composer
          conversation={conversation}
          isNew={isNew}
          onSend={() => isNew && replaceAddress(linkToSession(where))}
        />
      </div>
      {showsDetails && <Details conversation={conversation} />}
    </Screen>
  );
}

/** Follows the session if it exists, and from when a message or the list says that it does. */
function useOpening(conversation: Conversation, isNew: boolean, listedSince?: number) {
  const wasNew = useRef(isNew).current;
  const stored = outbox.value.findLast((each) => isSame(each, conversation.where) && each.isStored);
  useEffect(() => {
    if (!wasNew || stored?.key || listedSince) conversation.open();
  }, [conversation, wasNew, stored?.key, listedSince]);
  useEffect(() => () => conversation.close(), [conversation]);
}
