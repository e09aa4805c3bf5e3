// The console's icons, and the button that is only an icon.

const PATHS = {
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  minus: "M5 12h14",
  inbox: "M4 13l2-8h12l2 8v6H4zM4 13h5l1 2h4l1-2h5",
  search: "M11 4a7 7 0 1 0 0 14a7 7 0 0 0 0-14M16 16l4 4",
  chart: "M5 20v-7M12 20V5M19 20V9",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  timeline: "M4 6h8M9 12h11M6 18h7",
  fork: "M12 21v-8L6 7V3M12 13l6-6V3",
  trash: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
  theme: "M12 4a8 8 0 1 0 0 16a8 8 0 0 0 0-16v16M12 9h7M12 15h7",
  person: "M12 4a4 4 0 1 0 0 8a4 4 0 0 0 0-8M5 20c1-6 13-6 14 0",
  chevron: "M9 6l6 6-6 6",
  back: "M15 6l-6 6 6 6",
  leave: "M10 5H5v14h5M10 12h10M16 8l4 4-4 4",
  clock: "M12 4a8 8 0 1 0 0 16a8 8 0 0 0 0-16M12 8v4l3 2",
  handoff: "M4 8h15M15 4l4 4-4 4M20 16H5M9 12l-4 4 4 4",
  up: "M8 11v9H4v-9zM8 11l4-7c2 0 2 2 1 6h6c1 0 1 1 1 2l-2 8H8",
  down: "M8 13V4H4v9zM8 13l4 7c2 0 2-2 1-6h6c1 0 1-1 1-2l-2-8H8",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg viewBox="0 0 24 24" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}

interface Props {
  name: IconName;
  label: string;
  onClick: () => void;
  disabled?: boolean;
  pressed?: boolean;
}

export function IconButton({ name, label, pressed, ...rest }: Props) {
  return (
    <button
      type="button"
      class={`icon ${name}`}
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      {...rest}
    >
      <Icon name={name} />
    </button>
  );
}
