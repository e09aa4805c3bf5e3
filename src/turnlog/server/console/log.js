// Folds session events into what the page shows. It knows nothing of the DOM.

export class Log {
  /** The id of the last event. */
  after = 0;
  /** The conversation: messages, calls and notes. A `revision` changes whenever its owner does. */
  items = [];
  /** Each has `spans`, timed on a clock that stands still while the turn is suspended. */
  turns = [];
  waits = [];
  drafts = new Map();
  #calls = new Map();
  #requestAt = 0;

  get turn() {
    return this.turns.at(-1);
  }

  get running() {
    return this.turn?.status === "running";
  }

  apply(event) {
    if (event.event_id) {
      this.after = event.event_id;
      if (this.turn) this.turn.revision = this.after;
    }
    this.#handlers[event.type]?.(event);
  }

  #handlers = {
    connected: () => this.drafts.clear(),
    "agent.delta": ({ message_id, kind, text }) => {
      const id = `${kind} ${message_id}`;
      const whole = (this.drafts.get(id)?.text ?? "") + text;
      const role = kind === "text" ? "agent" : kind;
      this.drafts.set(id, {
        id,
        revision: whole.length,
        role,
        text: whole,
        media: [],
        draft: true,
      });
    },
    "agent.retracted": ({ message_id }) => this.#dropDrafts(message_id),
    "user.message": (event) => this.#add("user", event),
    "agent.message": (event) => {
      const isIt = ({ role, message_id }) => role === "agent" && message_id === event.message_id;
      const old = event.revised && this.items.findLast(isIt);
      if (old) Object.assign(old, { text: event.text, revision: old.revision + 1 });
      else this.#add("agent", event);
    },
    "system.message": (event) => this.#add("system", event),
    "agent.thinking": (event) => this.#add("thinking", event),
    "session.compacted": (event) => this.#add("summary", { text: event.summary }),
    "agent.tool_use": (event) => {
      this.#calls.set(event.id, this.#add("call", { ...event, call: event.id, status: "running" }));
    },
    "agent.tool_result": (event) => this.#settle(event),
    "user.tool_confirmation": (event) =>
      this.#answer(event, event.approved ? "approved" : "denied"),
    "user.custom_tool_result": (event) => this.#answer(event, "provided"),
    "span.model_request_start": ({ at }) => (this.#requestAt = at),
    "span.model_request_end": ({ at, message_id, model, usage }) => {
      this.#dropDrafts(message_id);
      this.#span({ kind: "model", name: model, usage }, this.#requestAt, at);
    },
    "session.status_running": (event) => this.#begin(event),
    "session.status_idle": (event) => this.#end(event),
    "session.rewound": ({ turn }) => {
      const [first] = this.turns.splice(this.turns.findIndex(({ number }) => number === turn));
      this.items.length = first.firstItem;
    },
  };

  #add(role, fields) {
    const item = { ...fields, role, id: this.after, revision: 0 };
    this.items.push(item);
    return item;
  }

  #change(id, changes) {
    const call = this.#calls.get(id);
    if (call) Object.assign(call, changes, { revision: call.revision + 1 });
  }

  #dropDrafts(id) {
    for (const kind of ["text", "thinking"]) this.drafts.delete(`${kind} ${id}`);
  }

  #span(fields, from, to) {
    const { turn } = this;
    if (!turn) return; // an imported conversation may have none
    const clock = (at) => Math.max(Math.min(at, turn.endedAt ?? at) - turn.at - turn.paused, 0);
    const start = clock(fields.kind === "wait" ? to : from);
    turn.spans.push({ ...fields, seconds: to - from, start, end: clock(to) });
    turn.seconds = Math.max(turn.seconds, clock(to));
  }

  #begin({ at, turn: number }) {
    if (this.turn?.number !== number) {
      const blank = { spans: [], seconds: 0, paused: 0, revision: this.after };
      this.turns.push({ number, at, firstItem: this.items.length, ...blank });
    }
    const { turn } = this;
    turn.paused += at - (turn.endedAt ?? at);
    Object.assign(turn, { status: "running", endedAt: null });
    for (const id of this.#calls.keys()) {
      if (!this.waits.some((wait) => wait.call_id === id)) this.#change(id, { status: "running" });
    }
  }

  #end({ at, result }) {
    const { turn } = this;
    if (!turn) return;
    if (turn.status === "running") turn.seconds = at - turn.at - turn.paused;
    Object.assign(turn, { status: result.reason, result, endedAt: turn.endedAt ?? at });
    this.waits = result.pending;
    this.drafts.clear();
    for (const id of this.#calls.keys()) this.#change(id, { status: "waiting" });
    if (!["completed", "terminal_tool", "suspended"].includes(result.reason)) {
      this.#add("ending", result);
    }
  }

  #answer({ at, tool_use_id: id, wait_id, by, input }, status) {
    const wait = this.waits.find((each) => each.id === wait_id);
    if (wait) this.#span({ kind: "wait", name: wait.name, status }, wait.created_at, at);
    this.waits = this.waits.filter((each) => each !== wait);
    this.#change(id, { status: "running", answer: { status, by }, ...(input && { input }) });
  }

  #settle({ at, tool_use_id: id, name, status, started_at, ...outcome }) {
    this.#change(id, { ...outcome, status, seconds: at - (started_at ?? at) });
    const wasAnswered = this.#calls.get(id)?.answer && !started_at;
    if (!wasAnswered) this.#span({ kind: "tool", name, status }, started_at ?? at, at);
    this.#calls.delete(id);
    this.#dropDrafts(id);
    this.waits = this.waits.filter((wait) => wait.call_id !== id);
  }
}
