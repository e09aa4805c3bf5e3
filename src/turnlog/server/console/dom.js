// Makes elements. A string always becomes a text node, never markup.

/** h("a.quiet", {href, onclick}, ...children). Children that are null or false are left out. */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  for (const [name, value] of Object.entries(props ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

/** Give `parent` these children. Those it already has stay put, with their focus and selection. */
export function arrange(parent, children) {
  const wanted = new Set(children.filter(Boolean));
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Like `items.map(make)`, but an item keeps its node for as long as its key stays the same. */
export function keyed(keyOf, make) {
  let nodes = new Map();
  return (items) => {
    const before = nodes;
    nodes = new Map();
    for (const item of items) {
      const key = keyOf(item);
      nodes.set(key, before.get(key) ?? make(item));
    }
    return [...nodes.values()];
  };
}

const ICONS = {
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  inbox: "M4 13l2-8h12l2 8v6H4zM4 13h5l1 2h4l1-2h5",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  timeline: "M4 6h8M9 12h11M6 18h7",
  fork: "M12 21v-8L6 7V3M12 13l6-6V3",
  trash: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
  theme: "M12 4a8 8 0 1 0 0 16a8 8 0 0 0 0-16v16M12 9h7M12 15h7",
  person: "M12 4a4 4 0 1 0 0 8a4 4 0 0 0 0-8M5 20c1-6 13-6 14 0",
  chevron: "M9 6l6 6-6 6",
};

export function icon(name) {
  const make = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const svg = make("svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(make("path")).setAttribute("d", ICONS[name]);
  return svg;
}

export function button(label, onclick, kind = "plain") {
  return h(`button.${kind}`, { type: "button", onclick }, label);
}

export function iconButton(name, label, onclick) {
  const props = { type: "button", title: label, "aria-label": label, onclick };
  return h(`button.icon.${name}`, props, icon(name));
}

/** Whether Enter was meant for us. An input method uses it to pick a word; Safari says so by 229. */
export function isEnter(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
}
