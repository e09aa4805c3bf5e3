// Something that unfolds.

import type { ComponentChildren } from "preact";
import { Icon } from "./Icon";

interface Props {
  kind?: string;
  summary: ComponentChildren;
  open?: boolean;
  children: ComponentChildren;
}

export function Fold({ kind = "note", summary, open, children }: Props) {
  return (
    <details class={kind} open={open}>
      <summary>
        <Icon name="chevron" />
        {summary}
      </summary>
      {children}
    </details>
  );
}
