// The ways to answer a wait: approve, edit, deny or provide.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Answer, Wait } from "../api/types";
import { t } from "../words/translate";
import { focusCardOf } from "./Card";
import { DenialForm, EditForm, QuestionForm, ResultForm } from "./forms";

interface Props {
  wait: Wait;
  isBusy: boolean;
  onAnswer: (answer: Answer) => void;
}

export function Controls({ wait, isBusy, onAnswer }: Props) {
  const [mode, setMode] = useState<"untouched" | "start" | "edit" | "deny">("untouched");
  const ref = useRef<HTMLFieldSetElement>(null);
  useLayoutEffect(() => {
    if (mode === "untouched") return;
    ref.current?.querySelector<HTMLElement>("textarea, input, select, button")?.focus();
  }, [mode]);

  function answer(given: Answer) {
    focusCardOf(ref.current);
    onAnswer(given);
  }

  const form = { wait, onAnswer: answer, onCancel: () => setMode("start") };
  const deny = (
    <button type="button" onClick={() => setMode("deny")}>
      {t("Deny")}
    </button>
  );

  function content() {
    if (mode === "deny") return <DenialForm {...form} />;
    if (mode === "edit") return <EditForm {...form} />;
    if (wait.kind === "input") return <QuestionForm {...form}>{deny}</QuestionForm>;
    if (wait.kind === "external") return <ResultForm {...form}>{deny}</ResultForm>;
    return (
      <div class="row">
        <button
          type="button"
          class="primary"
          onClick={() => answer({ type: "approve", id: wait.id })}
        >
          {t("Approve")}
        </button>
        {wait.editable && Object.keys(wait.args).length > 0 && (
          <button type="button" onClick={() => setMode("edit")}>
            {t("Edit")}
          </button>
        )}
        {deny}
      </div>
    );
  }

  return (
    <fieldset ref={ref} disabled={isBusy} aria-busy={isBusy}>
      {content()}
    </fieldset>
  );
}
