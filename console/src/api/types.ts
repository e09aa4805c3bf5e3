// Short names for the types that are generated from the OpenAPI document.

import type { components, paths } from "./schema";

export type Schemas = components["schemas"];
export type Item = Schemas["ConversationPage"]["items"][number];
export type ItemOf<Type extends string> = Extract<Item, { type: `item.${Type}` }>;
export type Wait = Schemas["Wait"];
export type Answer = Schemas["Answering"]["answers"][number];
export type SessionInfo = Schemas["SessionInfo"];

/** Names a session. */
export interface Where {
  user: string;
  session: string;
}

export type Method = "get" | "post" | "delete";
export type Path<M extends Method> = {
  [P in keyof paths]: paths[P][M] extends { responses: unknown } ? P : never;
}[keyof paths];

type Operation<M extends Method, P> = P extends keyof paths ? paths[P][M] : never;
type Content<T> = T extends { content: infer Kinds } ? Kinds[keyof Kinds] : undefined;

export type Query<M extends Method, P> =
  Operation<M, P> extends { parameters: { query?: infer Q } }
    ? Omit<NonNullable<Q>, "label"> & { label?: string[] }
    : never;
export type Body<P> =
  Operation<"post", P> extends { requestBody?: infer B } ? Content<NonNullable<B>> : never;
export type Reply<M extends Method, P> =
  Operation<M, P> extends { responses: infer R } ? Content<R[Exclude<keyof R, "default">]> : never;
