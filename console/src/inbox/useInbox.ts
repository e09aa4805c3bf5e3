// A page of the inbox, read again whenever the server tells of another version than the page's.

import { useEffect } from "preact/hooks";
import { get } from "../api/http";
import type { Query } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { inbox } from "../state/changes";

export function useInbox(query: Query<"get", "/api/inbox">) {
  const loaded = useLoaded(() => get("/api/inbox", query), query);
  const told = inbox.value;
  useEffect(() => {
    if (told && told.version !== loaded.value?.version) loaded.reload();
    // eslint-disable-next-line react-hooks/exhaustive-deps -- a page may be newer than what was told
  }, [told]);
  return loaded;
}
