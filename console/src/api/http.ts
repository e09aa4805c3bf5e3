// Requests to the session API, typed by its OpenAPI document.

import { signal } from "@preact/signals";
import { stored } from "../state/stored";
import { parse } from "./json";
import type { Body, Method, Path, Query, Reply, Schemas, Where } from "./types";

export const token = stored("token", "");

/** Whether the server has refused the sign-in. */
export const isRefused = signal(false);

export class HTTPError extends Error {
  /** `status` is 0 if the server was not reached. */
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

export const hasCode = (error: unknown, code: string) =>
  error instanceof HTTPError && error.code === code;

/** Whether the same request may soon succeed. A model's refusal, as of a key, needs a person. */
export const isPassing = (error: unknown) =>
  error instanceof HTTPError &&
  ([401, 429, 503].includes(error.status) || ["unreachable", "session_busy"].includes(error.code));

export const unreachable = () => new HTTPError(0, "unreachable", "The server cannot be reached.");

type Values = Partial<Record<string, string | number | boolean | string[] | null>>;

interface Options {
  query?: Values;
  body?: unknown;
  key?: string;
  signal?: AbortSignal;
}

/** A session's name goes in the query, since a browser rewrites a path that holds "..". */
function urlOf(path: string, query: Values): string {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(query)) {
    for (const each of [value ?? []].flat()) search.append(name, String(each));
  }
  return `.${path.replace("{session}", "-")}?${search.toString()}`;
}

export async function send(method: Method, path: string, options: Options): Promise<Response> {
  const { query = {}, body, key, signal } = options;
  const headers = new Headers({ "content-type": "application/json" });
  const bearer = token.peek();
  if (bearer) headers.set("authorization", `Bearer ${bearer}`);
  if (key) headers.set("idempotency-key", key);
  const request = { method, headers, signal, body: JSON.stringify(body) };
  const response = await fetch(urlOf(path, query), { ...request, redirect: "manual" }).catch(() => {
    throw unreachable();
  });
  if (response.ok) return response;
  // A proxy that wants a new sign-in redirects to its own page.
  const status = response.type === "opaqueredirect" ? 401 : response.status;
  if (status === 401 && bearer === token.peek()) isRefused.value = true;
  const failure = (await response.json().catch(() => null)) as Partial<Schemas["Failure"]> | null;
  const code = failure?.error?.code ?? (status > 501 ? "unreachable" : "");
  throw new HTTPError(status, code, failure?.error?.message ?? `HTTP ${status}`);
}

async function request(method: Method, path: string, options: Options): Promise<unknown> {
  const text = await (await send(method, path, options)).text().catch(() => {
    throw unreachable();
  });
  return text ? parse(text) : undefined;
}

export const get = <P extends Path<"get">>(path: P, query?: Query<"get", P>) =>
  request("get", path, { query: query }) as Promise<Reply<"get", P>>;

export const post = <P extends Path<"post">>(
  path: P,
  query: Query<"post", P>,
  body?: Body<P>,
  key?: string,
) => request("post", path, { query, body, key }) as Promise<Reply<"post", P>>;

export const remove = <P extends Path<"delete">>(path: P, query: Query<"delete", P>) =>
  request("delete", path, { query });

export const isSame = (a: Where, b: Where) => a.user === b.user && a.session === b.session;
