// The part of the address after `#`, which names the screen and its filters.

import { signal } from "@preact/signals";
import { token } from "../api/http";
import type { Where } from "../api/types";

export type Params = Partial<Record<string, string | number | null>>;

/** A token in the address is kept for the tab, and taken out of the history. */
function read(): URLSearchParams {
  const params = new URLSearchParams(location.hash.slice(1));
  const given = params.get("token");
  if (given !== null) {
    params.delete("token");
    history.replaceState(null, "", `#${params.toString()}`);
    token.value = given.trim().replace(/[^!-~]/g, "?"); // a header can hold nothing else
  }
  return params;
}

export const address = signal(read());
addEventListener("hashchange", () => (address.value = read()));

/** A link to a screen. Empty filters are left out. */
export function linkTo(screen: "inbox" | "sessions" | "overview", params: Params = {}): string {
  const given = Object.entries(params).filter(([, value]) => (value ?? "") !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return [`#${screen}`, search.toString()].filter(Boolean).join("&");
}

/** A link to a conversation, or to the inspector of one of its turns. */
export function linkToSession({ session, user }: Where, turn?: number): string {
  return `#${new URLSearchParams({ session, user }).toString()}${turn ? `&turn=${turn}` : ""}`;
}

export function go(link: string) {
  location.hash = link;
}

/** Goes there with no new entry in the history. */
export function replaceAddress(link: string) {
  history.replaceState(null, "", link);
  address.value = read();
}
