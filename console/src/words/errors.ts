// Failures, in words for an operator.

import { HTTPError } from "../api/http";
import { t } from "./translate";

const BY_CODE: Partial<Record<string, string>> = {
  unreachable: t("The server cannot be reached."),
  unauthenticated: t("You are not signed in."),
  unknown_session: t("This conversation does not exist, or has been deleted."),
  session_busy: t("The agent is still working. Try again in a moment."),
  taken_over: t("Another operator has taken this conversation over."),
  store_unavailable: t("The conversations cannot be read just now."),
};

export function explain(error: unknown): string {
  if (error instanceof SyntaxError) return t("That is not JSON: {0}", error.message);
  const known = error instanceof HTTPError ? BY_CODE[error.code] : undefined;
  return known ?? (error instanceof Error ? error.message : String(error));
}
