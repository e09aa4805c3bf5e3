// Arguments or a result, to read: named values as a list, and anything else as it is.

import { Fragment } from "preact";
import { isRecord } from "../api/json";
import { literal } from "../words/format";

export function Value({ value }: { value: unknown }) {
  if (!isRecord(value)) return <pre tabIndex={0}>{literal(value)}</pre>;
  return (
    <dl class="values">
      {Object.entries(value).map(([name, each]) => (
        <Fragment key={name}>
          <dt>{literal(name)}</dt>
          <dd>{literal(each)}</dd>
        </Fragment>
      ))}
    </dl>
  );
}
