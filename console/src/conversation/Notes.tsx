// What operators tell each other about a session. Neither the customer nor the agent sees it.

import { useState } from "preact/hooks";
import { get, post } from "../api/http";
import { randomId } from "../api/json";
import type { Where } from "../api/types";
import { useAction } from "../hooks/useAction";
import { useLoaded } from "../hooks/useLoaded";
import { versions } from "../state/changes";
import { Form, TextBox } from "../ui/Form";
import { Problem } from "../ui/Problem";
import { Time } from "../ui/Time";
import { userName } from "../words/names";
import { t } from "../words/translate";

const blankNote = () => ({ id: randomId(), text: "" });

export function Notes({ where }: { where: Where }) {
  const load = () => get("/api/sessions/{session}/notes", where);
  const { value, failure, reload } = useLoaded(load, where, versions.notes.value);
  const [note, setNote] = useState(blankNote);
  const action = useAction();

  async function add() {
    await post("/api/sessions/{session}/notes", where, note);
    setNote((typed) => (typed.id === note.id ? blankNote() : typed));
    reload();
  }

  return (
    <section class="turn notes">
      <header>
        <h2>{t("Private notes")}</h2>
        <span class="quiet">{t("Operators only")}</span>
      </header>
      {value?.notes.map(({ id, text, by, at }) => (
        <blockquote key={id} dir="auto">
          {text}
          <small>
            {userName(by)} · <Time at={at} />
          </small>
        </blockquote>
      ))}
      <Form onSubmit={() => action.run(add)}>
        <TextBox
          label={t("Add a note")}
          value={note.text}
          required
          onChange={(text) => setNote({ id: randomId(), text })}
        />
        {note.text && <button>{t("Save the note")}</button>}
      </Form>
      <Problem failure={action.failure ?? failure} />
    </section>
  );
}
