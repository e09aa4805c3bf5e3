// What became of a wait, and how to say it.

import { get } from "../api/http";
import type { ItemOf, Wait, Where } from "../api/types";
import { actorName, otherName } from "../words/names";
import { t } from "../words/translate";

export type Given = NonNullable<ItemOf<"wait">["answer"]>;

/** A wait that is over. One that expired or was cancelled has no answer. */
export interface Outcome {
  answer: Given | null;
}

export const whereIs = ({ user = "", session = "" }: Partial<Where>): Where => ({ user, session });

/** Asks the server. It gives null while the wait is open. */
export async function outcomeOf(wait: Wait): Promise<Outcome | null> {
  const { items } = await get("/api/sessions/{session}/conversation", whereIs(wait));
  const item = items.findLast((each) => each.type === "item.wait" && each.wait.id === wait.id);
  if (item?.type !== "item.wait") return { answer: null };
  return item.status === "open" ? null : { answer: item.answer };
}

export function answered({ type, by }: Given): string {
  const who = by ? actorName(by) : "";
  if (type === "approve") return who ? t("Approved by {0}", who) : t("Approved");
  if (type === "deny") return who ? t("Denied by {0}", who) : t("Denied");
  return who ? t("Answered by {0}", who) : t("Answered");
}

export function alreadyAnswered({ type, by }: Given): string {
  const who = by ? otherName(by) : t("someone else");
  if (type === "approve") return t("Already approved by {0}", who);
  return type === "deny" ? t("Already denied by {0}", who) : t("Already answered by {0}", who);
}
