// What every screen has: a bar with its title, and the focus when it opens.

import { signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useLayoutEffect } from "preact/hooks";
import { IconButton } from "../ui/Icon";
import { t } from "../words/translate";

export const isDrawerOpen = signal(false);

/** Puts the focus in the message box, or else at the top of the content. */
export function focusScreen() {
  const find = (selector: string) => document.querySelector<HTMLElement>(selector);
  const hasKeyboard = matchMedia("(hover: hover)").matches; // a phone would raise its own
  const box = hasKeyboard ? find(".composer textarea:enabled") : null;
  (box ?? find(".scroller"))?.focus({ preventScroll: true });
}

interface Props {
  class?: string;
  title: string;
  subtitle?: ComponentChildren;
  tools?: ComponentChildren;
  children: ComponentChildren;
}

export function Screen({ class: kind, title, subtitle, tools, children }: Props) {
  useLayoutEffect(focusScreen, []); // any later, it could take the focus from a quick reader
  return (
    <main class={kind} inert={isDrawerOpen.value}>
      <header class="bar">
        <IconButton name="menu" label={t("Menu")} onClick={() => (isDrawerOpen.value = true)} />
        <hgroup>
          <h1 dir="auto">{title}</h1>
          {subtitle && <p>{subtitle}</p>}
        </hgroup>
        <div class="row">{tools}</div>
      </header>
      {children}
    </main>
  );
}
