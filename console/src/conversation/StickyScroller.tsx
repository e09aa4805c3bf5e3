// Stays at its end as the conversation grows, unless the reader has scrolled up or is answering.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { t } from "../words/translate";

const NEAR_END_PX = 24;

/** Whether the pointer is among the cards, while one that is still open is wholly in view. */
function isAnswering(scroller: HTMLElement): boolean {
  const { top, bottom } = scroller.getBoundingClientRect();
  const open = [...scroller.querySelectorAll(".wait:not(.done)")];
  const places = open.map((card) => card.getBoundingClientRect());
  const isInView = places.some((place) => place.bottom > top && place.bottom <= bottom);
  return isInView && scroller.querySelector(".wait:hover") !== null;
}

interface Props {
  /** When this changes, earlier items have come in above, and the reader keeps their place. */
  beginsAt: number | null;
  /** When this names something new, it goes to its end. */
  endsAt?: string;
  children: ComponentChildren;
}

export function StickyScroller(props: Props) {
  const ref = useRef<HTMLDivElement>(null);
  const place = useRef({ sticks: true, top: 0, height: 0 }).current;

  useLayoutEffect(() => {
    const scroller = ref.current;
    if (!scroller) return;
    const sizes = new ResizeObserver(() => {
      place.height = scroller.scrollHeight;
      if (place.sticks && !isAnswering(scroller)) scroller.scrollTo(0, scroller.scrollHeight);
    });
    for (const each of [scroller, ...scroller.children]) sizes.observe(each);
    return () => sizes.disconnect();
  }, [place]);

  useLayoutEffect(() => {
    if (props.endsAt) place.sticks = true;
  }, [place, props.endsAt]);

  useLayoutEffect(() => {
    const scroller = ref.current;
    if (!place.sticks) scroller?.scrollTo(0, place.top + scroller.scrollHeight - place.height);
  }, [place, props.beginsAt]);

  return (
    <div
      ref={ref}
      class="scroller"
      tabIndex={-1}
      onScroll={({ currentTarget: { scrollTop, clientHeight, scrollHeight } }) => {
        if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) place.sticks = true;
        else if (scrollTop < place.top) place.sticks = false;
        place.top = scrollTop;
      }}
      onClick={({ target, currentTarget }) => {
        if (!(target as Element).closest("summary, .earlier")) return;
        place.sticks = false;
        place.top = currentTarget.scrollTop; // the last scroll event may be yet to come
      }}
    >
      <div class="items" role="log" aria-label={t("Conversation")}>
        {props.children}
      </div>
    </div>
  );
}
