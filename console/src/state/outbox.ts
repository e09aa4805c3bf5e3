// Messages on their way. Each is kept with its idempotency key until the server has stored it, so
// it arrives once, whatever happens to the connection or the page.

import { signal } from "@preact/signals";
import { isPassing, isSame, post } from "../api/http";
import { randomId } from "../api/json";
import { sleep } from "../api/stream";
import type { Item, Where } from "../api/types";
import { explain } from "../words/errors";
import { t } from "../words/translate";
import { linkToSession } from "./address";
import { stored } from "./stored";

const RETRY_MS = 1000;
const LINGER_MS = 1500; // for the stream to bring a stored message, so that it does not flicker

export interface Outgoing extends Where {
  key: string;
  role: "user" | "assistant";
  text: string;
  /** The time of the last item on the screen when it was written. */
  after: number;
  isStored?: boolean;
}

export const outbox = stored<Outgoing[]>("outbox", []);

/** What is in each session's message box, by its link; under "", that of a new chat. */
export const unsent = stored<Partial<Record<string, string>>>("unsent", {});

/** Why the last message to each session was refused, by its link. */
export const refusals = signal<Partial<Record<string, string>>>({});

const delivering = new Set<string>();

export function keepUnsent(link: string, text: string) {
  unsent.value = { ...unsent.value, [link]: text || undefined };
}

export function enqueue(message: Omit<Outgoing, "key">) {
  refusals.value = { ...refusals.value, [linkToSession(message)]: undefined };
  outbox.value = [...outbox.value, { ...message, key: randomId() }];
  void deliverTo(message);
}

/** Goes on with what an earlier page in this tab had not delivered. */
export function resumeOutbox() {
  outbox.value = outbox.value.filter((message) => !message.isStored);
  for (const message of outbox.value) void deliverTo(message);
}

/** A session's outgoing messages that are not yet among its items. */
export function stillOutgoing(where: Where, items: Item[]): Outgoing[] {
  const candidates = new Set(items.filter((item) => item.type === "item.message"));
  return outbox.value.filter((message) => {
    if (!isSame(message, where)) return false;
    const arrived = [...candidates].find(
      ({ role, text, at }) => role === message.role && text === message.text && at > message.after,
    );
    return !(arrived && candidates.delete(arrived));
  });
}

/** One at a time, which keeps their order and leaves the browser's connections free. */
async function deliverTo(where: Where) {
  const link = linkToSession(where);
  if (delivering.has(link)) return;
  delivering.add(link);
  const next = () => outbox.value.find((each) => isSame(each, where) && !each.isStored);
  for (let message = next(); message; message = next()) {
    try {
      settle(message, await deliver(message));
    } catch (error) {
      if (isPassing(error)) await sleep(RETRY_MS);
      else settle(message, explain(error));
    }
  }
  delivering.delete(link);
}

/** Gives the reason if a guard blocks the message. */
async function deliver({ user, session, role, text, key }: Outgoing): Promise<string | null> {
  const where = { user, session };
  if (role === "assistant") {
    await post("/api/sessions/{session}/replies", where, { text }, key);
    return null;
  }
  const { turn, result } = await post("/api/sessions/{session}/messages", where, { text }, key);
  return turn === 0 ? result?.text || result?.stop_reason || t("stopped") : null;
}

/** A message that was refused goes back into its box. */
function settle(message: Outgoing, refusal: string | null) {
  const link = linkToSession(message);
  const drop = () => (outbox.value = outbox.value.filter(({ key }) => key !== message.key));
  if (refusal === null) {
    outbox.value = outbox.value.map((each) =>
      each.key === message.key ? { ...each, isStored: true } : each,
    );
    setTimeout(drop, LINGER_MS);
    return;
  }
  keepUnsent(link, [message.text, unsent.value[link]].filter(Boolean).join("\n"));
  refusals.value = { ...refusals.value, [link]: refusal };
  drop();
}
