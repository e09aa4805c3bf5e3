// Light or dark.

import { stored } from "./stored";

const chosen = stored("theme", "", localStorage);
chosen.subscribe((scheme) => (document.documentElement.style.colorScheme = scheme));

/** Switching back to the system's own scheme follows the system again. */
export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (chosen.value || system) === "dark" ? "light" : "dark";
  chosen.value = next === system ? "" : next;
}
