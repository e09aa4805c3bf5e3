// Who is signed in.

import { signal } from "@preact/signals";
import { get, isRefused, token } from "../api/http";
import type { Schemas } from "../api/types";
import { stored } from "./stored";

export const caller = signal<Schemas["Identity"] | null>(null);

const lastUser = stored<string | null>("user", null);

/** The caller, for the screens, which are shown only once there is one. */
export function me(): Schemas["Identity"] {
  if (!caller.value) throw new Error("Nobody is signed in.");
  return caller.value;
}

/** What is on the screen and in the tab belongs to one caller, so any other starts anew. */
export async function identify() {
  const found = await get("/api/me");
  const isOther = lastUser.value !== null && lastUser.value !== found.user;
  if (isOther) {
    const kept = token.value;
    forget();
    token.value = kept;
  }
  if (isOther || (caller.value && caller.value.operator !== found.operator)) {
    location.reload();
    return;
  }
  lastUser.value = found.user;
  caller.value ??= found;
  isRefused.value = false;
}

export function signOut() {
  const { sign_out } = me();
  forget();
  history.replaceState(null, "", location.pathname);
  if (sign_out) location.assign(sign_out);
  else location.reload();
}

function forget() {
  token.value = "";
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(`turnlog ${location.pathname} `)) sessionStorage.removeItem(key);
  }
}
