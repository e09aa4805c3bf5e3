// Reads something from the server, and reads it again when it has changed.

import { useEffect, useMemo, useReducer, useRef } from "preact/hooks";
import { recoveries } from "../state/changes";

export interface Loaded<T> {
  value?: T;
  failure?: unknown;
  reload: () => void;
}

/**
 * A new `key` is another thing, and starts empty. With new `versions`, the old value stays until
 * the new one has come; versions that pass meanwhile add up to one more request.
 */
export function useLoaded<T>(
  load: () => Promise<T>,
  key: unknown,
  ...versions: unknown[]
): Loaded<T> {
  const [, redraw] = useReducer<number, undefined>((count) => count + 1, 0);
  const latest = useRef(load);
  latest.current = load;
  const name = JSON.stringify(key);
  const current = useRef(name);
  current.current = name;

  const loaded = useMemo(() => {
    let isBusy = false;
    let isStale = false;
    async function run() {
      isStale = true;
      if (isBusy) return;
      isBusy = true;
      while (isStale && current.current === name) {
        isStale = false;
        try {
          state.value = await latest.current();
          state.failure = undefined;
        } catch (error) {
          state.failure = error;
        }
        redraw(undefined);
      }
      isBusy = false;
    }
    const state: Loaded<T> = { reload: () => void run() };
    return state;
  }, [name]);

  const recovered = recoveries.value;
  // eslint-disable-next-line react-hooks/exhaustive-deps -- the caller names what it depends on
  useEffect(() => loaded.reload(), [loaded, recovered, ...versions]);
  return { ...loaded };
}
