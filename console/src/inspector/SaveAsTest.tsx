// Saves a session as a file, and shows the line that makes a test of it.

import { useState } from "preact/hooks";
import { get } from "../api/http";
import type { Where } from "../api/types";
import { Confirm } from "../ui/Dialog";
import { t } from "../words/translate";

export function SaveAsTest({ where }: { where: Where }) {
  const [isOpen, setOpen] = useState(false);
  const name = where.session.replace(/\W+/g, "_").slice(0, 60) || "session";

  async function download() {
    const { lines } = await get("/api/sessions/{session}/export", where);
    const href = URL.createObjectURL(new Blob([lines], { type: "application/jsonl" }));
    Object.assign(document.createElement("a"), { href, download: `${name}.jsonl` }).click();
    URL.revokeObjectURL(href);
  }

  return (
    <>
      <button type="button" onClick={() => setOpen(true)}>
        {t("Save as a test")}
      </button>
      {isOpen && (
        <Confirm
          title={t("Save as a test")}
          verb={t("Download")}
          kind="primary"
          act={download}
          onClose={() => setOpen(false)}
        >
          <p>
            {t("With this file, the test below fails if the agent stops acting as it did here.")}
          </p>
          <pre tabIndex={0}>
            {"from turnlog.testing import replay_test\n\n"}
            {`test_${name} = replay_test(agent, "${name}.jsonl")`}
          </pre>
          <p class="quiet">
            {t("The file holds the whole conversation. Check it before sharing it.")}
          </p>
        </Confirm>
      )}
    </>
  );
}
