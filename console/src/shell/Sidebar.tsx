// The ways to each screen, the latest sessions, and who is signed in.

import type { ComponentChildren } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { token } from "../api/http";
import { useSteady } from "../hooks/useSteady";
import { Standing } from "../sessions/Standing";
import { address, linkTo, linkToSession } from "../state/address";
import { me, signOut } from "../state/caller";
import { latestSessions, waiting } from "../state/changes";
import { switchTheme } from "../state/theme";
import { Icon, IconButton } from "../ui/Icon";
import { Time } from "../ui/Time";
import { count } from "../words/format";
import { userName } from "../words/names";
import { t } from "../words/translate";
import { focusScreen, isDrawerOpen } from "./Screen";

export function Sidebar() {
  const { user, operator, agent, sign_out } = me();
  const ref = useRef<HTMLElement>(null);
  const isOpen = isDrawerOpen.value;
  useEffect(() => {
    if (!isOpen) return;
    ref.current?.querySelector("a")?.focus();
    return focusScreen;
  }, [isOpen]);

  const params = address.value;
  return (
    <nav
      ref={ref}
      aria-label={t("Menu")}
      onKeyDown={({ key }) => key === "Escape" && (isDrawerOpen.value = false)}
    >
      <header>
        <img src="console/icon.svg" alt="" />
        <b>turnlog</b>
        <span>{agent}</span>
      </header>
      <Link href="#" isCurrent={params.size === 0}>
        <Icon name="plus" /> {t("New chat")}
      </Link>
      <Link href={linkTo("inbox")} isCurrent={params.has("inbox")}>
        <Icon name="inbox" /> {t("Inbox")}
        {waiting.value > 0 && <span class="count">{count(waiting.value)}</span>}
      </Link>
      <Link href={linkTo("sessions")} isCurrent={params.has("sessions")}>
        <Icon name="search" /> {t("Sessions")}
      </Link>
      {operator && (
        <Link href={linkTo("overview")} isCurrent={params.has("overview")}>
          <Icon name="chart" /> {t("Overview")}
        </Link>
      )}
      <h2>{t("Latest")}</h2>
      <Latest />
      <footer>
        <Icon name="person" />
        <span>{operator ? `${userName(user)} · ${t("Operator")}` : userName(user)}</span>
        <IconButton name="theme" label={t("Light or dark")} onClick={switchTheme} />
        {(token.value || sign_out) && (
          <IconButton name="leave" label={t("Sign out")} onClick={signOut} />
        )}
      </footer>
    </nav>
  );
}

function Latest() {
  const [sessions, handlers] = useSteady(latestSessions.value ?? [], linkToSession);
  const open = (name: string) => address.value.get(name);
  return (
    <div class="sessions" {...handlers}>
      {latestSessions.value && !sessions.length && <p class="quiet">{t("No sessions yet.")}</p>}
      {sessions.map((info) => (
        <Link
          key={linkToSession(info)}
          href={linkToSession(info)}
          isCurrent={info.session === open("session") && info.user === (open("user") ?? me().user)}
        >
          <span class="name" dir="auto">
            {info.title || info.session}
          </span>
          <span class="about">
            {info.user !== me().user && `${userName(info.user)} · `}
            <Time at={info.updated_at} />
          </span>
          <Standing info={info} isBrief />
        </Link>
      ))}
    </div>
  );
}

function Link(props: { href: string; isCurrent: boolean; children: ComponentChildren }) {
  return (
    <a
      href={props.href}
      aria-current={props.isCurrent ? "page" : undefined}
      onClick={() => (isDrawerOpen.value = false)}
    >
      {props.children}
    </a>
  );
}
