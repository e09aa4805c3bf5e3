// The forms of the answers that need more than a click.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { get } from "../api/http";
import { parse } from "../api/json";
import type { Answer, Wait } from "../api/types";
import { useLoaded } from "../hooks/useLoaded";
import { me } from "../state/caller";
import { Form, TextBox } from "../ui/Form";
import { Problem } from "../ui/Problem";
import { t } from "../words/translate";
import { Field } from "./Field";
import { type Schema, shapeOf } from "./schema";

interface Props {
  wait: Wait;
  onAnswer: (answer: Answer) => void;
  onCancel: () => void;
}

export function DenialForm({ wait, onAnswer, onCancel }: Props) {
  const [reason, setReason] = useState("");
  const deny = () => onAnswer({ type: "deny", id: wait.id, reason: reason.trim() || null });
  return (
    <Form onSubmit={deny} onCancel={onCancel}>
      <TextBox label={t("Reason (optional)")} value={reason} onChange={setReason} />
      <Buttons kind="danger" verb={t("Deny")} onCancel={onCancel} />
    </Form>
  );
}

/** Where the tool's schema cannot be had, the form follows the arguments themselves. */
async function schemaOf({ name, path = [] }: Wait): Promise<Schema> {
  const { tools } = me().operator ? await get("/api/tools") : { tools: [] };
  const tool = tools.find((each) => each.name === name && each.path.join() === path.join());
  return tool?.parameters ?? {};
}

export function EditForm({ wait, onAnswer, onCancel }: Props) {
  const [args, setArgs] = useState<unknown>(wait.args);
  const { value: schema, failure } = useLoaded(() => schemaOf(wait), wait.id);
  const approve = () => onAnswer({ type: "approve", id: wait.id, args: args as Wait["args"] });
  return (
    <Form onSubmit={approve} onCancel={onCancel}>
      <div ref={focusOnce} key={Boolean(schema)}>
        {schema && <Field label="" schema={schema} value={args} required onChange={setArgs} />}
      </div>
      <Problem failure={failure} />
      {schema && <Buttons kind="primary" verb={t("Approve with edits")} onCancel={onCancel} />}
    </Form>
  );
}

function focusOnce(element: HTMLElement | null) {
  element?.querySelector<HTMLElement>("textarea, input, select")?.focus();
}

export function QuestionForm({
  wait,
  onAnswer,
  children,
}: Props & { children: ComponentChildren }) {
  const schema: Schema = wait.schema ?? {};
  const [output, setOutput] = useState<unknown>();
  const label = shapeOf(schema, schema, output).type === "object" ? "" : t("Your answer");
  return (
    <Form onSubmit={() => onAnswer({ type: "provide", id: wait.id, output: output ?? null })}>
      <Field label={label} schema={schema} value={output} required onChange={setOutput} />
      <div class="row">
        <button class="primary">{t("Answer")}</button>
        {children}
      </div>
    </Form>
  );
}

export function ResultForm({ wait, onAnswer, children }: Props & { children: ComponentChildren }) {
  const [text, setText] = useState("");
  const [isJson, setJson] = useState(false);
  const [error, setError] = useState(false);
  const [failure, setFailure] = useState<unknown>(null);
  function provide() {
    try {
      setFailure(null);
      onAnswer({ type: "provide", id: wait.id, output: isJson ? parse(text) : text, error });
    } catch (problem) {
      setFailure(problem);
    }
  }
  return (
    <Form onSubmit={provide}>
      <TextBox label={t("Result")} value={text} onChange={setText} required />
      <div class="row">
        <button class="primary">{t("Provide")}</button>
        {children}
        <Check label={t("It failed")} onChange={setError} />
        <Check label="JSON" onChange={setJson} />
      </div>
      <Problem failure={failure} />
    </Form>
  );
}

function Check({ label, onChange }: { label: string; onChange: (isOn: boolean) => void }) {
  return (
    <label class="check">
      <input type="checkbox" onChange={(event) => onChange(event.currentTarget.checked)} />
      {label}
    </label>
  );
}

function Buttons({ kind, verb, onCancel }: { kind: string; verb: string; onCancel: () => void }) {
  return (
    <div class="row">
      <button class={kind}>{verb}</button>
      <button type="button" onClick={onCancel}>
        {t("Cancel")}
      </button>
    </div>
  );
}
