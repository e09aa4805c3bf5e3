// A modal dialog, and the one that asks before something is done.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useAction } from "../hooks/useAction";
import { t } from "../words/translate";
import { Form } from "./Form";
import { Problem } from "./Problem";

interface DialogProps {
  title: string;
  /** Without this, it cannot be dismissed. */
  onClose?: () => void;
  children: ComponentChildren;
}

export function Dialog({ title, onClose, children }: DialogProps) {
  const ref = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    ref.current?.showModal();
    return () => void setTimeout(() => document.activeElement === document.body && opener?.focus());
  }, []);
  return (
    <dialog ref={ref} aria-label={title} onClose={onClose ?? (() => ref.current?.showModal())}>
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}

interface ConfirmProps extends DialogProps {
  verb: string;
  kind?: "danger" | "primary";
  act: () => Promise<unknown>;
  onClose: () => void;
}

export function Confirm({ title, verb, kind = "danger", act, onClose, children }: ConfirmProps) {
  const action = useAction();
  return (
    <Dialog title={title} onClose={onClose}>
      <Form onSubmit={() => action.run(() => act().then(onClose))}>
        {children}
        <Problem failure={action.failure} />
        <div class="row">
          <button type="button" onClick={onClose}>
            {t("Cancel")}
          </button>
          <button class={kind} aria-disabled={action.isBusy}>
            {verb}
          </button>
        </div>
      </Form>
    </Dialog>
  );
}
