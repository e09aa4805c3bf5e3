// The server's indexes, of which the first use of a large store has to wait for the building.

import { signal } from "@preact/signals";
import { get } from "../api/http";

/** How much of each is built, from 0 to 1, once the server has said. */
export const built = { search: signal<number | null>(null), report: signal<number | null>(null) };

export type IndexName = keyof typeof built;

export async function whenBuilt(name: IndexName) {
  while (built[name].value !== 1) built[name].value = (await get("/api/index", { name })).share;
}
