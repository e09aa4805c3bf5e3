// One item of the inbox. When it is no longer listed, it finds out why.

import { hasCode } from "../api/http";
import type { Schemas, Wait } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { linkToSession } from "../state/address";
import { Card } from "../waits/Card";
import { UnknownCard } from "../waits/UnknownCard";
import { WaitCard } from "../waits/WaitCard";
import { type Outcome, outcomeOf } from "../waits/outcome";
import { actorName, userName } from "../words/names";
import { t } from "../words/translate";

interface Props {
  item: Schemas["InboxItem"];
  isListed: boolean;
}

export function InboxCard({ item, isListed }: Props) {
  const { wait, operator } = item;
  const find = async () => (wait && !isListed ? endOf(wait) : null);
  const { value: outcome = null } = useLoaded(find, item.id, isListed);
  const link = linkToSession(item);
  const source = (
    <a class="source" href={link} dir="auto">
      {userName(item.user)} · {item.title || item.session}
    </a>
  );
  if (wait) return <WaitCard wait={wait} outcome={outcome} operator={operator} source={source} />;
  if (item.unknown) return <UnknownCard call={item.unknown} isOpen={isListed} source={source} />;
  return (
    <Card kind="reply" since={item.since} isDone={!isListed} source={source}>
      <blockquote dir="auto">{item.message}</blockquote>
      {isListed ? (
        <div class="row">
          <a class="button primary" href={link}>
            {t("Open the conversation")}
          </a>
          {operator && <span class="quiet">{t("Taken over by {0}", actorName(operator))}</span>}
        </div>
      ) : (
        <p class="verdict">
          <b>{t("This no longer waits.")}</b>
        </p>
      )}
    </Card>
  );
}

async function endOf(wait: Wait): Promise<Outcome | null> {
  try {
    return await outcomeOf(wait);
  } catch (error) {
    if (hasCode(error, "unknown_session")) return { answer: null };
    throw error;
  }
}
