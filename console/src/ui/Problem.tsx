// Says why something failed, if it did.

import { explain } from "../words/errors";

export function Problem({ failure }: { failure: unknown }) {
  if (!failure) return null;
  return (
    <p class="problem" role="alert">
      {explain(failure)}
    </p>
  );
}
