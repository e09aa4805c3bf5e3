// A call that was cut off. A person finds out whether it took effect, and says so.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { get, hasCode, post } from "../api/http";
import type { ItemOf, Schemas } from "../api/types";
import { useAction } from "../hooks/useAction";
import { useLoaded } from "../hooks/useLoaded";
import { Problem } from "../ui/Problem";
import { Value } from "../ui/Value";
import { actorName } from "../words/names";
import { t } from "../words/translate";
import { Card, focusCardOf, nameOf } from "./Card";
import { whereIs } from "./outcome";

type Call = Schemas["Unresolved"];

interface Props {
  call: Call;
  isOpen: boolean;
  source?: ComponentChildren;
}

export function resolved({ name, happened, failed, by }: ItemOf<"resolution">): string {
  let words = happened ? t("{0} did happen", name) : t("{0} did not happen", name);
  if (failed) words = t("{0} failed", name);
  return by ? t("{0}, confirmed by {1}", words, actorName(by)) : words;
}

async function resolutionOf(call: Call) {
  const { items } = await get("/api/sessions/{session}/conversation", whereIs(call));
  return items.filter((item) => item.type === "item.resolution").find((r) => r.call_id === call.id);
}

export function UnknownCard({ call, isOpen, source }: Props) {
  const action = useAction();
  const [output, setOutput] = useState("");
  const [attempt, setAttempt] = useState<"none" | "taken" | "refused">("none");
  const isDone = !isOpen || attempt !== "none";
  const find = async () => (isDone ? resolutionOf(call) : undefined);
  const { value: resolution } = useLoaded(find, call.id, isDone);

  async function resolve(happened: boolean) {
    const result = (happened && output.trim()) || null;
    const answers = [{ type: "resolve" as const, id: call.id, happened, output: result }];
    try {
      await post("/api/sessions/{session}/answers", whereIs(call), { answers });
      setAttempt("taken");
    } catch (error) {
      if (!hasCode(error, "invalid_answer")) throw error;
      setAttempt("refused");
    }
  }

  const choice = (label: string, happened: boolean) => (
    <button
      type="button"
      onClick={({ currentTarget }) => {
        focusCardOf(currentTarget);
        action.run(() => resolve(happened));
      }}
    >
      {label}
    </button>
  );

  const name = nameOf(call);
  return (
    <Card kind="unknown" name={name} since={call.at} isDone={isDone} source={source}>
      <p>{t("This call was cut off. Check whether it took effect. It will not be run again.")}</p>
      <Value value={call.args} />
      {isDone ? (
        <p class="verdict" role="status" data-status={attempt === "refused" ? "error" : ""}>
          <b>{resolution ? resolved(resolution) : t("This no longer waits.")}</b>
          {attempt === "refused" && t("Your answer was not used.")}
        </p>
      ) : (
        <fieldset disabled={action.isBusy}>
          <input
            type="text"
            aria-label={t("Its result, if it happened (optional)")}
            placeholder={t("Its result, if it happened (optional)")}
            onInput={(event) => setOutput(event.currentTarget.value)}
          />
          <div class="row">
            {choice(t("It happened"), true)}
            {choice(t("It did not happen"), false)}
          </div>
          <Problem failure={action.failure} />
        </fieldset>
      )}
    </Card>
  );
}
