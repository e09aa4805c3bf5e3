// Plain words for the API's names of states and people.

import { me } from "../state/caller";
import { t } from "./translate";

const DEFAULT_USER = "default";

const STATUSES: Partial<Record<string, string>> = {
  running: t("running"),
  waiting: t("waiting"),
  suspended: t("waiting"),
  idle: t("idle"),
  ok: t("done"),
  error: t("error"),
  denied: t("denied"),
  skipped: t("skipped"),
  cancelled: t("cancelled"),
  expired: t("expired"),
  unknown: t("outcome unknown"),
  completed: t("completed"),
  terminal_tool: t("answered"),
  answered: t("answered"),
  closed: t("closed"),
  stopped: t("stopped"),
  max_steps: t("too many steps"),
  limit: t("limit reached"),
  failed: t("failed"),
  interrupted: t("interrupted"),
  discarded: t("discarded"),
};

export const statusName = (status: string) => STATUSES[status] ?? status.replaceAll("_", " ");

export const KIND_NAMES = {
  approval: t("Needs approval"),
  external: t("Needs a result"),
  input: t("Needs an answer"),
  unknown: t("Outcome unknown"),
  reply: t("Needs a reply"),
};

/** Whose session it is. */
export const userName = (user: string) => (user === DEFAULT_USER ? t("Local user") : user);

/** Someone other than the reader, within a sentence. */
export const otherName = (by: string) => (by === DEFAULT_USER ? t("the local operator") : by);

/** Who did something, within a sentence. */
export const actorName = (by: string) => (by === me().user ? t("you") : otherName(by));
