// The frame around the screens: it signs in, follows the server, and shows what the address names.

import { useEffect } from "preact/hooks";
import { isRefused, token } from "../api/http";
import { ConversationScreen } from "../conversation/ConversationScreen";
import { InboxScreen } from "../inbox/InboxScreen";
import { InspectorScreen } from "../inspector/InspectorScreen";
import { OverviewScreen } from "../overview/OverviewScreen";
import { SessionsScreen } from "../sessions/SessionsScreen";
import { address, linkToSession } from "../state/address";
import { caller, me } from "../state/caller";
import { followChanges, outage, waiting } from "../state/changes";
import { resumeOutbox } from "../state/outbox";
import { Problem } from "../ui/Problem";
import { t } from "../words/translate";
import { focusScreen, isDrawerOpen } from "./Screen";
import { Sidebar } from "./Sidebar";
import { SignIn } from "./SignIn";

export function App() {
  const [user, session] = [address.value.get("user"), address.value.get("session")];
  const owner = session === null ? null : (user ?? caller.value?.user ?? null);
  const credentials = token.value;
  useEffect(() => {
    const connection = new AbortController();
    const open = session === null || owner === null ? null : { user: owner, session };
    followChanges(open, connection.signal);
    return () => connection.abort();
  }, [owner, session, credentials]);

  return (
    <>
      {caller.value && <Frame />}
      {isRefused.value ? <SignIn /> : !caller.value && <Problem failure={outage.value} />}
    </>
  );
}

function Frame() {
  const count = waiting.value;
  useEffect(resumeOutbox, []);
  useEffect(() => {
    document.title = count ? `(${count}) turnlog` : "turnlog";
  }, [count]);

  return (
    <div class={isDrawerOpen.value ? "frame drawer" : "frame"}>
      <button type="button" class="skip" onClick={focusScreen}>
        {t("Skip to the content")}
      </button>
      <Sidebar />
      <div class="scrim" onClick={() => (isDrawerOpen.value = false)} />
      <CurrentScreen />
      {Boolean(outage.value) && !isRefused.value && (
        <p class="outage" role="alert">
          {t("The server cannot be reached, so this may be out of date. Reconnecting…")}
        </p>
      )}
    </div>
  );
}

function CurrentScreen() {
  const params = address.value;
  const filters = Object.fromEntries(params);
  if (params.has("inbox")) return <InboxScreen filters={filters} />;
  if (params.has("sessions")) return <SessionsScreen filters={filters} />;
  if (params.has("overview")) return <OverviewScreen filters={filters} />;
  const session = params.get("session");
  const where = session === null ? null : { session, user: params.get("user") ?? me().user };
  const turn = Number(params.get("turn"));
  if (where && turn) {
    return <InspectorScreen key={linkToSession(where, turn)} where={where} turn={turn} />;
  }
  return <ConversationScreen where={where} />;
}
