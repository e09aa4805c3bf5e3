// The links between the pages of a list.

import { t } from "../words/translate";

interface Props {
  cursor?: string;
  next?: string | null;
  linkTo: (cursor: string | null) => string;
}

export function Pager({ cursor, next, linkTo }: Props) {
  return (
    <div class="row pager">
      {cursor && (
        <a class="button" href={linkTo(null)}>
          {t("First page")}
        </a>
      )}
      {next && (
        <a class="button" href={linkTo(next)}>
          {t("Next page")}
        </a>
      )}
    </div>
  );
}
