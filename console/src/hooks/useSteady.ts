// Keeps a live list still while someone points at it.

import { useRef, useState } from "preact/hooks";

/** The old members in their old places, each in its latest state, and then the new ones. */
export function steadied<T>(old: T[], fresh: T[], keyOf: (member: T) => string): T[] {
  return [...new Map([...old, ...fresh].map((member) => [keyOf(member), member])).values()];
}

/** The list to draw, and the handlers for its element. */
export function useSteady<T>(list: T[], keyOf: (member: T) => string) {
  const [isHeld, setHeld] = useState(false);
  const shown = useRef(list);
  shown.current = isHeld ? steadied(shown.current, list, keyOf) : list;
  const handlers = { onPointerMove: () => setHeld(true), onPointerLeave: () => setHeld(false) };
  return [shown.current, handlers] as const;
}
