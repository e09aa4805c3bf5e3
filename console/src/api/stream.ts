// Server-sent events. EventSource cannot send a token, so they are read from `fetch`.

import { HTTPError, send, unreachable } from "./http";
import { parse } from "./json";
import type { Path, Query, Reply, Schemas } from "./types";

const RECONNECT_MS = 1000;

export const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));

/** The frames of a stream and the ids between them, until it ends. */
export async function* frames<P extends Path<"get">>(
  path: P,
  query: Query<"get", P>,
  signal: AbortSignal,
): AsyncGenerator<Reply<"get", P> | { type: "id"; id: number }> {
  for await (const line of lines(await send("get", path, { query: query, signal }))) {
    if (line.startsWith("id: ")) yield { type: "id", id: Number(line.slice(4)) };
    if (!line.startsWith("data: ")) continue;
    const frame = parse(line.slice(6));
    const { error } = frame as Partial<Schemas["Failure"]>;
    if (error) throw new HTTPError(503, error.code, error.message);
    yield frame as Reply<"get", P>;
  }
}

async function* lines({ body }: Response): AsyncGenerator<string> {
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { value } = await reader.read().catch(() => {
      throw unreachable();
    });
    if (value === undefined) return;
    const [first = "", ...others] = value.split("\n");
    const whole = [rest + first, ...others];
    rest = whole.pop() ?? "";
    yield* whole;
  }
}

interface Connection {
  /** `resumes` says that the last connection has only just ended, and without a failure. */
  connect: (signal: AbortSignal, resumes: boolean) => Promise<void>;
  /** Returns whether to try again. */
  onFailure: (error: unknown) => boolean;
}

/** Connects again and again. A hidden tab lets go, as a browser has six connections to a server. */
export async function keepConnected(until: AbortSignal, { connect, onFailure }: Connection) {
  let resumes = false;
  while (!until.aborted) {
    if (document.hidden) {
      await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
      continue;
    }
    const attempt = new AbortController();
    const signal = AbortSignal.any([until, attempt.signal]);
    addEventListener("visibilitychange", () => attempt.abort(), { signal });
    const pause = sleep(RECONNECT_MS);
    try {
      await connect(signal, resumes);
      resumes = true;
    } catch (error) {
      resumes = false;
      if (!signal.aborted && !onFailure(error)) return;
    } finally {
      attempt.abort();
    }
    await pause;
  }
}
