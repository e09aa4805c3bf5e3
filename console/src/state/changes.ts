// What the server pushes: the latest sessions, signs that something is to be read again, the time.

import { batch, computed, signal } from "@preact/signals";
import { frames, keepConnected } from "../api/stream";
import type { Reply, Schemas, SessionInfo, Where } from "../api/types";
import { identify } from "./caller";

const SILENCE_MS = 12_000; // the server's clock comes every five seconds

export const latestSessions = signal<SessionInfo[] | null>(null);
export const inbox = signal<Schemas["InboxSize"] | null>(null);
export const waiting = computed(() => inbox.value?.total ?? 0);
export const versions = { notes: signal(0), subagents: signal(0) };

/** The store's time, in Unix seconds. Ages follow it, since this machine's clock may be wrong. */
export const now = signal(Date.now() / 1000);

/** Why the screen is not being kept up to date, if it is not. */
export const outage = signal<unknown>(null);

/** Counts the times that the connection has come back, after which all is read again. */
export const recoveries = signal(0);

export function followChanges(open: Where | null, until: AbortSignal) {
  async function connect(signal: AbortSignal) {
    const silence = new AbortController();
    const watch = () =>
      setTimeout(() => {
        outage.value = new DOMException("The server is silent.", "TimeoutError");
        silence.abort();
      }, SILENCE_MS);
    let timer = watch();
    try {
      await identify();
      const query = { session: open?.session, owner: open?.user };
      const ended = AbortSignal.any([signal, silence.signal]);
      for await (const frame of frames("/api/changes", query, ended)) {
        clearTimeout(timer);
        timer = watch();
        if (frame.type !== "id") batch(() => take(frame));
      }
    } finally {
      clearTimeout(timer);
    }
  }

  function onFailure(error: unknown) {
    outage.value = error;
    return true;
  }

  void keepConnected(until, { connect, onFailure });
}

function take(frame: Reply<"get", "/api/changes">) {
  if (outage.value) recoveries.value++;
  outage.value = null;
  switch (frame.type) {
    case "clock":
      now.value = frame.now;
      break;
    case "inbox":
      inbox.value = frame;
      break;
    case "changes":
      latestSessions.value = frame.sessions;
      versions.notes.value = frame.notes ?? 0;
      versions.subagents.value = frame.subagents ?? 0;
  }
}
