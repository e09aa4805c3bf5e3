// A call that waits: what it asks, the ways to answer, and then what became of it.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { hasCode, post } from "../api/http";
import type { Answer, Wait } from "../api/types";
import { useAction } from "../hooks/useAction";
import { me } from "../state/caller";
import { Problem } from "../ui/Problem";
import { Value } from "../ui/Value";
import { clock, literal, relative } from "../words/format";
import { otherName } from "../words/names";
import { t } from "../words/translate";
import { Card, nameOf } from "./Card";
import { Controls } from "./Controls";
import { type Outcome, alreadyAnswered, answered, outcomeOf, whereIs } from "./outcome";

interface Props {
  wait: Wait;
  outcome: Outcome | null;
  /** Who has taken the session over. No other operator may answer. */
  operator: string | null;
  source?: ComponentChildren;
  /** Called once the answer is stored, unless the reader has moved on meanwhile. */
  onAnswered?: () => void;
}

type Attempt = "none" | "sent" | "refused";

export function WaitCard({ wait, operator, source, onAnswered, ...props }: Props) {
  const action = useAction();
  const [attempt, setAttempt] = useState<Attempt>("none");
  const [found, setFound] = useState<Outcome | null>(null);
  const outcome = props.outcome ?? found;

  /** A repeat of someone else's answer succeeds too, so the server is asked whose stands. */
  async function give(answer: Answer) {
    const focused = document.activeElement;
    setAttempt("sent");
    try {
      await post("/api/sessions/{session}/answers", whereIs(wait), { answers: [answer] });
    } catch (error) {
      setAttempt("refused");
      const other = hasCode(error, "invalid_answer") && (await outcomeOf(wait));
      if (!other) throw error;
      setFound(other);
      return;
    }
    if (document.activeElement === focused) onAnswered?.();
    setFound(await outcomeOf(wait));
  }

  const name = nameOf(wait);
  const obstacle = obstacleTo(wait, operator);
  return (
    <Card kind={wait.kind} name={name} since={wait.created_at} isDone={!!outcome} source={source}>
      {wait.reason && <p dir="auto">{wait.reason}</p>}
      <Value value={wait.args} />
      <Terms wait={wait} />
      {outcome ? (
        <Verdict wait={wait} outcome={outcome} attempt={attempt} />
      ) : obstacle ? (
        <p class="verdict quiet">{obstacle}</p>
      ) : (
        <>
          <Controls
            wait={wait}
            isBusy={action.isBusy}
            onAnswer={(answer) => action.run(() => give(answer))}
          />
          <Problem failure={action.failure} />
        </>
      )}
    </Card>
  );
}

function obstacleTo({ answerable, role }: Wait, operator: string | null): string | null {
  if (answerable) return null;
  if (role === "user") return t("Waiting for the customer.");
  if (operator !== null && operator !== me().user) {
    return t("Waiting for {0}, who has taken over.", otherName(operator));
  }
  return role ? t("Waiting for someone with this role.") : t("Waiting for an operator.");
}

function Terms({ wait: { role, expires_at } }: { wait: Wait }) {
  const terms = [
    role && t("Role: {0}", role === "user" ? t("customer") : role),
    expires_at && t("Deadline: {0} ({1})", clock(expires_at), relative(expires_at)),
  ].filter(Boolean);
  return terms.length ? <p class="quiet">{terms.join(" · ")}</p> : null;
}

function Verdict(props: { wait: Wait; outcome: Outcome; attempt: Attempt }) {
  const { wait, attempt } = props;
  const { answer } = props.outcome;
  const edits = editsOf(wait, answer);
  const isOwn = answer && attempt === "sent" && (answer.by ?? me().user) === me().user;
  let words = t("This no longer waits.");
  if (answer) words = isOwn ? answered(answer) : alreadyAnswered(answer);
  const isLate = attempt !== "none" && !isOwn;
  return (
    <p class="verdict" role="status" data-status={isLate ? "error" : isOwn ? "ok" : ""}>
      <b>{words}</b>
      {edits && <code title={edits}>{edits}</code>}
      {isLate && t("Your answer was not used.")}
    </p>
  );
}

/** The arguments that an approval changed, as `cents → 100`. */
function editsOf(wait: Wait, answer: Outcome["answer"]): string {
  const args = (answer?.type === "approve" && answer.args) || wait.args;
  return Object.keys({ ...wait.args, ...args })
    .filter((name) => literal(args[name]) !== literal(wait.args[name]))
    .map((name) => `${name} → ${literal(args[name], 0)}`)
    .join(", ");
}
