// Values that outlast a reload.

import { type Signal, signal } from "@preact/signals";

/** A signal that is kept for this tab, or in another storage. Each mounted app has its own. */
export function stored<T>(name: string, initial: T, storage = sessionStorage): Signal<T> {
  const key = `turnlog ${location.pathname} ${name}`;
  const kept = storage.getItem(key);
  const value = signal(kept === null ? initial : (JSON.parse(kept) as T));
  value.subscribe((latest) => storage.setItem(key, JSON.stringify(latest)));
  return value;
}
