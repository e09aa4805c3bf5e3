// One session's conversation, as the server sends it: its latest page, and then each change.

import { batch, signal } from "@preact/signals";
import { get, hasCode, isPassing } from "../api/http";
import { frames, keepConnected } from "../api/stream";
import type { Item, Reply, Schemas, Where } from "../api/types";

const PAGE = 100;

/** A reply that is still being written. */
export interface Draft {
  id: string;
  text: string;
  thinking: string;
}

export class Conversation {
  readonly phase = signal<"new" | "loading" | "open" | "missing">("new");
  readonly items = signal<Item[]>([]);
  readonly drafts = signal<Draft[]>([]);
  readonly before = signal<number | null>(null);
  readonly isRunning = signal(false);
  readonly operator = signal<string | null>(null);
  readonly allowed = signal<Schemas["Session"]["allowed"]>([]);
  readonly failure = signal<unknown>(null);
  #connection: AbortController | null = null;
  #place: { log_id: string; after: number } | null = null;
  /** Whether anything since the last reading began has said that the session exists. */
  #mayExist = false;

  constructor(readonly where: Where) {}

  /** Begins to follow the session, unless it already does. */
  open() {
    this.#mayExist = true;
    if (this.#connection) return;
    if (this.phase.peek() === "new") this.phase.value = "loading";
    this.#connection = new AbortController();
    void keepConnected(this.#connection.signal, {
      connect: (signal, resumes) => this.#follow(signal, resumes),
      onFailure: (error) => this.#fail(error),
    });
  }

  close() {
    this.#connection?.abort();
    this.#connection = null;
  }

  async showEarlier() {
    const before = this.before.value;
    if (before === null) return;
    const query = { ...this.where, before, limit: PAGE };
    const page = await get("/api/sessions/{session}/conversation", query);
    if (this.before.value !== before) return; // it was read again meanwhile
    const known = new Set(this.items.value.map((item) => item.id));
    this.items.value = [...page.items.filter((item) => !known.has(item.id)), ...this.items.value];
    this.before.value = page.before;
  }

  /** After a gap the session may have been made anew, so it is read again. */
  async #follow(signal: AbortSignal, resumes: boolean) {
    if (!resumes) this.#place = null;
    const place = (this.#place ??= await this.#load());
    const query = { ...this.where, ...place, items: true, deltas: true };
    this.drafts.value = []; // each connection sends them from their start
    for await (const frame of frames("/api/sessions/{session}/stream", query, signal)) {
      if (
        ["session.rewound", "session.redacted", "session.messages_withdrawn"].includes(frame.type)
      ) {
        this.#place = null;
        return;
      }
      if (frame.type === "id") place.after = frame.id;
      else batch(() => this.#take(frame));
    }
  }

  /** The session is read after the page, so that the stream repeats whatever came between. */
  async #load() {
    this.#mayExist = false;
    const page = await get("/api/sessions/{session}/conversation", { ...this.where, limit: PAGE });
    const session = await get("/api/sessions/{session}", this.where);
    batch(() => {
      this.items.value = page.items;
      this.before.value = page.before;
      this.isRunning.value = session.status === "running";
      this.operator.value = session.operator;
      this.allowed.value = session.allowed;
      this.failure.value = null;
      this.phase.value = "open";
    });
    this.#mayExist = true; // if the stream's log is gone, another may have taken its place
    return { log_id: page.log_id, after: page.head };
  }

  #take(frame: Reply<"get", "/api/sessions/{session}/stream">) {
    if (frame.type === "agent.delta") this.#extend(frame);
    if (frame.type === "agent.retracted" || frame.type === "item.message") {
      this.drafts.value = this.drafts.value.filter((draft) => draft.id !== frame.message_id);
    }
    if (frame.type === "item.start") this.isRunning.value = true;
    if (frame.type === "item.takeover") this.operator.value = frame.operator;
    if (frame.type === "session.status_idle") {
      this.isRunning.value = false;
      this.drafts.value = [];
    }
    if (isItem(frame)) {
      // A message that was held comes again with a new time, and moves to where it is said.
      const staying = this.items.value.filter(({ id, at }) => id !== frame.id || at === frame.at);
      this.items.value = upserted(staying, frame);
    }
  }

  #extend({ message_id: id, kind, text }: Schemas["Delta"]) {
    const draft = this.drafts.value.find((each) => each.id === id) ?? {
      id,
      text: "",
      thinking: "",
    };
    this.drafts.value = upserted(this.drafts.value, { ...draft, [kind]: draft[kind] + text });
  }

  #fail(error: unknown): boolean {
    const isGone = hasCode(error, "unknown_session");
    if (isGone ? this.#mayExist : isPassing(error)) return true;
    this.close();
    batch(() => {
      this.phase.value = "missing";
      this.failure.value = isGone ? null : error;
      this.items.value = [];
      this.drafts.value = [];
      this.before.value = this.operator.value = null;
      this.isRunning.value = false;
    });
    return false;
  }
}

const isItem = (frame: { type: string }): frame is Item => frame.type.startsWith("item.");

function upserted<T extends { id: string }>(list: T[], value: T): T[] {
  const place = list.findLastIndex((each) => each.id === value.id);
  return place < 0 ? [...list, value] : list.with(place, value);
}
