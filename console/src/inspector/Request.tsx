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
  const load = () => get("/api/sessions/{session}/requests", query);
  const { value, failure } = useLoaded(load, query, span.request);
  const request = value?.requests[span.request ?? 0];
  return (
    <section class="panel request">
      <header>
        <h2>{t("What the model saw")}</h2>
        <span class="quiet">{request && `${request.model} · ${request.purpose}`}</span>
      </header>
      <Problem failure={failure} />
      {request && <Content request={request} />}
    </section>
  );
}

function Content({ request }: { request: Schemas["ModelRequest"] }) {
  const { system, tools, settings, messages, changed, added, removed } = request;
  const [shown, setShown] = useState(LATEST);
  const first = Math.max(messages.length - shown, 0);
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
      {first > 0 && (
        <button type="button" onClick={() => setShown(shown + 5 * LATEST)}>
          {t("Show earlier messages")}
        </button>
      )}
      {messages.slice(first).map(({ role, content }, place) => (
        <div key={first + place} class="seen">
          <b>{ROLES[role]}</b>
          <div>
            {content.map((block, place) => (
              <Block key={place} block={block} />
            ))}
            {changed.includes(first + place) && <small>{t("Middleware then changed this.")}</small>}
            {added.includes(first + place) && <small>{t("Middleware added this.")}</small>}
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
