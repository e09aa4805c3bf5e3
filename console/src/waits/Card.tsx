// The frame of something that needs a person. Once done, it keeps its size, so nothing moves.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Time } from "../ui/Time";
import { KIND_NAMES } from "../words/names";

interface Props {
  kind: keyof typeof KIND_NAMES;
  name?: string;
  since: number;
  isDone: boolean;
  /** Says whose it is, where the screen does not. */
  source?: ComponentChildren;
  children: ComponentChildren;
}

/** A call's name, after those of the sub-agents that lead to it. */
export const nameOf = (call: { path?: string[]; name: string }) =>
  [...(call.path ?? []), call.name].join(" › ");

/** For a control that is about to go: its card keeps the keyboard's place. */
export function focusCardOf(control: Element | null) {
  control?.closest<HTMLElement>(".wait")?.focus({ preventScroll: true });
}

export function Card({ kind, name, since, isDone, source, children }: Props) {
  const ref = useRef<HTMLElement>(null);
  const height = useRef(0);
  useLayoutEffect(() => {
    const card = ref.current;
    if (!card || isDone) return;
    const sizes = new ResizeObserver(() => (height.current = card.getBoundingClientRect().height));
    sizes.observe(card);
    return () => sizes.disconnect();
  }, [isDone]);

  return (
    <section
      ref={ref}
      class={isDone ? "wait done" : "wait"}
      aria-label={[KIND_NAMES[kind], name].filter(Boolean).join(": ")}
      tabIndex={-1}
      style={{ minHeight: isDone ? `${height.current}px` : undefined }}
    >
      <header>
        <span class="kind">{KIND_NAMES[kind]}</span>
        <code>{name}</code>
        <Time at={since} />
      </header>
      {source}
      {children}
    </section>
  );
}
