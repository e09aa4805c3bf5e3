// A status, in its colour.

import { statusName } from "../words/names";

export function Badge({ status, label }: { status: string; label?: string }) {
  return (
    <span class="badge" data-status={status}>
      {label ?? statusName(status)}
    </span>
  );
}
