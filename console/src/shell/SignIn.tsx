// Asks for a token, or for a new sign-in. What was being typed stays behind it.

import { useState } from "preact/hooks";
import { token } from "../api/http";
import { caller } from "../state/caller";
import { Dialog } from "../ui/Dialog";
import { Form } from "../ui/Form";
import { t } from "../words/translate";

export function SignIn() {
  const [text, setText] = useState("");
  return (
    <Dialog title={caller.value ? t("Your sign-in has expired") : t("Sign in")}>
      <Form onSubmit={() => (token.value = text.trim())}>
        <p class="quiet">
          {token.value
            ? t("The access token was not accepted.")
            : t("Enter an access token. If your site signs you in, do that and reload.")}
        </p>
        <input
          type="password"
          required
          pattern=" *[!-~]+ *"
          aria-label={t("Access token")}
          placeholder={t("Access token")}
          onInput={(event) => setText(event.currentTarget.value)}
        />
        <div class="row">
          <button type="button" onClick={() => location.reload()}>
            {t("Reload")}
          </button>
          <button class="primary">{t("Sign in")}</button>
        </div>
      </Form>
    </Dialog>
  );
}
