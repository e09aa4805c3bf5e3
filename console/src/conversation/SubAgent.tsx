// A sub-agent's own conversation, under its call. Only operators may read it.

import type { FunctionComponent } from "preact";
import { get } from "../api/http";
import type { Item, ItemOf, Where } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { me } from "../state/caller";
import { versions } from "../state/changes";
import { t } from "../words/translate";

interface Props {
  where: Where;
  call: ItemOf<"call">;
  /** Draws the items, which may hold further sub-agents. */
  Items: FunctionComponent<{ where: Where; items: Item[]; isChild: boolean }>;
}

/** A sub-agent is called with a `task`. For another such tool, the server has no log to give. */
export function SubAgent(props: Props) {
  return me().operator && props.call.args?.task !== undefined ? <Log {...props} /> : null;
}

function Log({ where, call, Items }: Props) {
  const query = { ...where, child: call.call_id };
  const load = () => get("/api/sessions/{session}/conversation", query);
  const { value: page } = useLoaded(load, query, call.result ? null : versions.subagents.value);
  if (!page) return null;
  return (
    <div class="child" role="group" aria-label={t("Sub-agent {0}", call.name)}>
      <Items where={where} items={page.items} isChild />
    </div>
  );
}
