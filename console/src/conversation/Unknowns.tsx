// The cards of a session's unknown calls, for an operator to resolve.

import { useRef } from "preact/hooks";
import { get } from "../api/http";
import type { Item, Schemas, Where } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { steadied } from "../hooks/useSteady";
import { UnknownCard } from "../waits/UnknownCard";

const concernsThem = (item: Item) =>
  item.type === "item.resolution" ||
  item.type === "item.end" ||
  (item.type === "item.call" && item.result?.status === "unknown");

export function Unknowns({ where, items }: { where: Where; items: Item[] }) {
  const load = () => get("/api/sessions/{session}/unresolved", where);
  const open = useLoaded(load, where, items.filter(concernsThem).length).value?.unresolved ?? [];
  const shown = useRef<Schemas["Unresolved"][]>([]);
  shown.current = steadied(shown.current, open, (call) => call.id);
  return shown.current.map((call) => (
    <UnknownCard key={call.id} call={call} isOpen={open.includes(call)} />
  ));
}
