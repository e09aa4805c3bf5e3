// One number that sums a screen up.

import type { ComponentChild } from "preact";

export function Figure({ label, value }: { label: string; value: ComponentChild }) {
  return (
    <p class="figure">
      <span>{label}</span>
      <b>{value}</b>
    </p>
  );
}
