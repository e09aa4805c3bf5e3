// What the model saw in one request.

import { useState } from "preact/hooks";
import { get } from "../api/http";
import type { Schemas, Where } from "../api/types";
import { Attachment } from "../conversation/Attachment";
import { useLoaded } from "../hooks/useLoaded";
import { Fold } from "../ui/Fold";
import { Problem } from "../ui/Problem";
import { Value } from "../ui/Value";
import { count, literal } from "../words/format";
import { statusName } from "../words/names";
import { t } from "../words/translate";
import type { Span } from "./Waterfall";

const LATEST = 20;
const ROLES = { user: t("User"), assistant: t("Agent"), system: t("System"), tool: t("Tool") };

export function Request({ where, turn, span }: { where: Where; turn: number; span: Span }) {
  const query = { ...where, ...(span.child ? { child: span.child } : { turn }) };
  const [last, setLast] = useState(LATEST);
  const load = () => get("/api/sessions/{session}/requests", { ...query, last });
  const { value, failure } = useLoaded(load, query, span.request, last);
  const request = value?.requests[span.request ?? 0];
  return (
    <section class="panel request">
      <header>
        <h2>{t("What the model saw")}</h2>
        <span class="quiet">{request && `${request.model} · ${request.purpose}`}</span>
      </header>
      <Problem failure={failure} />
      {request && <Content request={request} onMore={() => setLast(last + 5 * LATEST)} />}
    </section>
  );
}

function Content({ request, onMore }: { request: Schemas["ModelRequest"]; onMore: () => void }) {
  const { system, tools, settings, messages, changed, added, removed, skipped } = request;
  return (
    <>
      {!request.complete && <p class="problem">{t("Its instructions and tools were lost.")}</p>}
      {system && (
        <Fold summary={t("Instructions")} open>
          <Value value={system} />
        </Fold>
      )}
      <Fold summary={t("Tools: {0}", count(tools.length))}>
        <Value value={Object.fromEntries(tools.map((tool) => [tool.name, tool.description]))} />
      </Fold>
      {Object.keys(settings).length > 0 && (
        <Fold summary={t("Settings")}>
          <Value value={settings} />
        </Fold>
      )}
      {removed > 0 && <p class="quiet">{t("Messages left out by middleware: {0}", removed)}</p>}
      {skipped > 0 && (
        <button type="button" onClick={onMore}>
          {t("Show earlier messages")}
        </button>
      )}
      {messages.map(({ role, content }, place) => (
        <div key={skipped + place} class="seen">
          <b>{ROLES[role]}</b>
          <div>
            {content.map((block, place) => (
              <Block key={place} block={block} />
            ))}
            {changed.includes(skipped + place) && (
              <small>{t("Middleware then changed this.")}</small>
            )}
            {added.includes(skipped + place) && <small>{t("Middleware added this.")}</small>}
          </div>
        </div>
      ))}
    </>
  );
}

function Block({ block }: { block: Schemas["Message"]["content"][number] }) {
  switch (block.type) {
    case "text":
    case "thinking":
      return (
        <p class={block.type === "text" ? "said" : "said quiet"} dir="auto">
          {block.text}
        </p>
      );
    case "tool_call":
      return <Value value={`${block.name} ${block.arguments ?? ""}`} />;
    case "tool_result": {
      const result = literal(block.output ?? block.reason, 0);
      return <Value value={`${block.name} (${statusName(block.status)}): ${result}`} />;
    }
    case "media":
      return <Attachment media={block} />;
    case "opaque":
      return null;
  }
}
