// A click acts once, and only on what it was aimed at.

const DOUBLE_CLICK_MS = 700;

const cardOf = ({ target }: Event) => (target as Element).closest(".wait");

export function watchAim() {
  let aimedAt: Element | null = null;
  let timer = 0;

  // A card that slides under a resting pointer gets no such event.
  addEventListener("pointermove", (event) => (aimedAt = cardOf(event)), { capture: true });

  function onClick(event: PointerEvent) {
    if (!event.detail || !(event.target as Element).closest("button")) return; // as by a key
    const card = cardOf(event);
    if (event.detail > 1 || (card && event.pointerType === "mouse" && card !== aimedAt)) {
      event.preventDefault();
      event.stopPropagation();
    } else if (card) {
      // A slow double click counts as two, so the other cards take no click for a moment.
      document.querySelector("[data-aimed]")?.removeAttribute("data-aimed");
      card.setAttribute("data-aimed", "");
      document.body.classList.add("aiming");
      clearTimeout(timer);
      timer = setTimeout(() => document.body.classList.remove("aiming"), DOUBLE_CLICK_MS);
    }
  }
  addEventListener("click", onClick, { capture: true });
}
