// Draws each kind of item that the server sends.

import { type ComponentChild, Fragment } from "preact";
import { useState } from "preact/hooks";
import type { Item, ItemOf, Where } from "../api/types";
import { focusScreen } from "../shell/Screen";
import { Badge } from "../ui/Badge";
import { Value } from "../ui/Value";
import { WaitCard } from "../waits/WaitCard";
import { t } from "../words/translate";
import { Call } from "./Call";
import { Event } from "./Event";
import { Feedback } from "./Feedback";
import { Aside, Message } from "./Message";
import { SubAgent } from "./SubAgent";

interface Props {
  where: Where;
  items: Item[];
  operator?: string | null;
  /** A sub-agent's waits are answered, and its reply is rated, in the session's own conversation. */
  isChild?: boolean;
}

export function Items({ where, items, operator = null, isChild }: Props) {
  const ofType = <T extends string>(type: T) =>
    items.filter((item): item is ItemOf<T> => item.type === `item.${type}`);
  const waits = Map.groupBy(ofType("wait"), ({ wait }) => wait.call_id);
  const ratings = Map.groupBy(ofType("rating"), (rating) => rating.message_id);
  const askers = new Set(
    ofType("wait").map(({ wait, status }) => status === "open" && wait.path?.[0]),
  );
  const spoken = new Set(ofType("message").map((message) => message.call_id));

  function draw(item: Item): ComponentChild {
    switch (item.type) {
      case "item.message":
        return (
          <Message item={item}>
            {item.role === "assistant" && !isChild && (
              <Feedback where={where} id={item.message_id} ratings={ratings.get(item.message_id)} />
            )}
          </Message>
        );
      case "item.call": {
        const own = waits.get(item.call_id) ?? [];
        const isOnlyItsWords = spoken.has(item.call_id) || !item.result;
        if (item.terminal && isOnlyItsWords && !own.length) return null;
        return (
          <>
            <Call item={item} waits={own} where={where} waitsBelow={askers.has(item.name)} />
            <SubAgent where={where} call={item} Items={Items} />
          </>
        );
      }
      case "item.wait":
        return !isChild && <OpenWait item={item} operator={operator} />;
      case "item.summary":
        return <Aside label={t("Older messages were summarised")} text={item.summary} />;
      case "item.takeover":
      case "item.handoff":
      case "item.timer":
      case "item.reminder":
      case "item.resolution":
        return <Event item={item} />;
      case "item.end":
        return <Ending item={item} />;
      case "item.start":
      case "item.rating":
        return null;
    }
  }

  return items.map((item) => <Fragment key={item.id}>{draw(item)}</Fragment>);
}

/** A wait that was over before it came on the screen shows only in its call. */
function OpenWait({ item, operator }: { item: ItemOf<"wait">; operator: string | null }) {
  const [wasOpen] = useState(item.status === "open");
  if (!wasOpen) return null;
  const outcome = item.status === "open" ? null : { answer: item.answer };
  return (
    <WaitCard wait={item.wait} outcome={outcome} operator={operator} onAnswered={focusScreen} />
  );
}

/** A turn that ends well shows nothing more, unless its output is all that it has to say. */
function Ending({ item: { result } }: { item: ItemOf<"end"> }) {
  if (!["completed", "terminal_tool"].includes(result.reason)) {
    return (
      <p class="ending">
        <Badge status={result.reason} />
        {result.stop_reason}
      </p>
    );
  }
  if (result.text || result.output == null) return null;
  return (
    <section class="output parts">
      <h3>{t("Result")}</h3>
      <Value value={result.output} />
    </section>
  );
}
