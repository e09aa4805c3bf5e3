// What people thought of a reply, and the reader's own thumbs.

import { post } from "../api/http";
import type { ItemOf, Where } from "../api/types";
import { useAction } from "../hooks/useAction";
import { me } from "../state/caller";
import { Icon, IconButton } from "../ui/Icon";
import { Problem } from "../ui/Problem";
import { userName } from "../words/names";
import { t } from "../words/translate";

interface Props {
  where: Where;
  id: string;
  ratings?: ItemOf<"rating">[];
}

const NAMES = { up: t("Good reply"), down: t("Bad reply") };

export function Feedback({ where, id, ratings = [] }: Props) {
  const action = useAction();
  const own = ratings.find(({ by }) => (by ?? where.user) === me().user);
  const told = ratings.filter((each) => each.comment || (each.rating && each !== own));

  function rate(choice: "up" | "down") {
    const rating = own?.rating === choice ? null : choice;
    const body = { message_id: id, rating, comment: own?.comment };
    action.run(() => post("/api/sessions/{session}/feedback", where, body));
  }

  return (
    <div class="feedback">
      {(["up", "down"] as const).map((choice) => (
        <IconButton
          key={choice}
          name={choice}
          label={NAMES[choice]}
          pressed={own?.rating === choice}
          onClick={() => rate(choice)}
        />
      ))}
      {told.map(({ id, rating, comment, by }) => (
        <span key={id} class="opinion" data-status={rating === "down" ? "error" : "ok"} dir="auto">
          {rating && <Icon name={rating} />}
          {userName(by ?? where.user)}: {comment ?? (rating && NAMES[rating])}
        </span>
      ))}
      <Problem failure={action.failure} />
    </div>
  );
}
