// A line across the conversation, for something that happened and that nobody said.

import type { ItemOf } from "../api/types";
import { Icon, type IconName } from "../ui/Icon";
import { Time } from "../ui/Time";
import { resolved } from "../waits/UnknownCard";
import { clock } from "../words/format";
import { actorName } from "../words/names";
import { t } from "../words/translate";

type EventItem = ItemOf<"takeover" | "handoff" | "timer" | "reminder" | "resolution">;

export function Event({ item }: { item: EventItem }) {
  const [icon, words] = describe(item);
  return (
    <p class="event">
      <Icon name={icon} />
      <span dir="auto">{words}</span>
      <Time at={item.at} />
    </p>
  );
}

function describe(item: EventItem): [IconName, string] {
  switch (item.type) {
    case "item.takeover":
      if (item.operator === null) return ["person", t("Handed back to the agent")];
      return ["person", t("Taken over by {0}", actorName(item.operator))];
    case "item.handoff":
      return ["handoff", t("Handed to the agent {0}", item.agent)];
    case "item.timer":
      return ["clock", timerWords(item)];
    case "item.reminder":
      return ["clock", t("Reminder: {0} is still waiting", item.wait.name)];
    case "item.resolution":
      return ["search", resolved(item)];
  }
}

function timerWords({ status, key, due, text }: ItemOf<"timer">): string {
  if (status === "set") return t("Timer {0} set for {1}: {2}", key, clock(due ?? 0), text ?? "");
  return status === "fired" ? t("Timer {0} went off", key) : t("Timer {0} was dropped", key);
}
