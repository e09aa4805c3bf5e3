// A form that the page handles itself, and the text box that submits it on Enter.

import type { ComponentChildren, Ref } from "preact";

interface FormProps {
  class?: string;
  onSubmit: () => void;
  onCancel?: () => void;
  children: ComponentChildren;
}

export function Form({ onSubmit, onCancel, ...rest }: FormProps) {
  return (
    <form
      {...rest}
      onSubmit={(event) => {
        event.preventDefault();
        onSubmit();
      }}
      onKeyDown={(event) => {
        if (event.key === "Escape" && !event.isComposing) onCancel?.();
      }}
    />
  );
}

interface BoxProps {
  label: string;
  value: string;
  onChange: (text: string) => void;
  placeholder?: string;
  required?: boolean;
  disabled?: boolean;
  boxRef?: Ref<HTMLTextAreaElement>;
}

export function TextBox({ label, onChange, boxRef, ...rest }: BoxProps) {
  return (
    <textarea
      ref={boxRef}
      rows={Math.min(rest.value.split("\n").length, 12)}
      dir="auto"
      aria-label={label}
      placeholder={label}
      {...rest}
      onInput={(event) => onChange(event.currentTarget.value)}
      onKeyDown={(event) => {
        if (!isEnter(event)) return;
        event.preventDefault();
        if (!event.repeat) event.currentTarget.form?.requestSubmit();
      }}
    />
  );
}

/** Whether Enter was meant for us. An input method uses it to pick a word; Safari says so by 229. */
function isEnter(event: KeyboardEvent): boolean {
  // eslint-disable-next-line @typescript-eslint/no-deprecated
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
}
