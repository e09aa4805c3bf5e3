// Something that was said, with its attachments and sources.

import type { ComponentChildren } from "preact";
import type { ItemOf, Schemas } from "../api/types";
import { Markdown } from "../markdown/Markdown";
import { ExternalLink } from "../ui/ExternalLink";
import { Fold } from "../ui/Fold";
import { Icon } from "../ui/Icon";
import { clock } from "../words/format";
import { userName } from "../words/names";
import { t } from "../words/translate";
import { Attachment } from "./Attachment";

interface Props {
  item: ItemOf<"message">;
  children: ComponentChildren;
}

export function Message({ item, children }: Props) {
  const { role, text, media, by, held } = item;
  if (role === "system") return <Aside label={t("Note from the application")} text={text} />;
  const kinds = ["message", role === "user" ? "user" : "agent", by && "human", held && "held"];
  return (
    <>
      {item.reasoning && <Aside label={t("Reasoning")} text={item.reasoning} />}
      {(text || media.length > 0) && (
        <article class={kinds.filter(Boolean).join(" ")} title={clock(item.at)}>
          {by && (
            <div class="by">
              <Icon name="person" />
              {t("Operator")} · {userName(by)}
            </div>
          )}
          {role === "user" ? <Said text={text} /> : <Markdown text={text} />}
          {media.map((each, place) => (
            <Attachment key={place} media={each} />
          ))}
          {item.sources.map((source, place) => (
            <Citation key={place} source={source} />
          ))}
          {item.interrupted && <small>{t("Interrupted")}</small>}
          {held && <small>{t("Held: the agent has not seen this yet")}</small>}
          {children}
        </article>
      )}
    </>
  );
}

/** Text that is not part of the conversation itself, folded away. */
export function Aside({ label, text, open }: { label: string; text: string; open?: boolean }) {
  return (
    <Fold summary={label} open={open}>
      <Said text={text} />
    </Fold>
  );
}

export const Said = ({ text }: { text: string }) => (
  <div class="said" dir="auto">
    {text}
  </div>
);

function Citation({ source: { id, title, url, text = "" } }: { source: Schemas["Source"] }) {
  return (
    <div class="file source" title={text}>
      {id && `[^${id}] `}
      <ExternalLink href={url ?? ""}>{title ?? url ?? text.slice(0, 200)}</ExternalLink>
    </div>
  );
}
