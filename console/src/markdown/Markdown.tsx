// Markdown as elements. HTML stays text, and a remote image is only a link.

import markdownIt, { type Token } from "markdown-it";
import { type ComponentChild, h } from "preact";
import { useMemo } from "preact/hooks";
import { ExternalLink } from "../ui/ExternalLink";
import { t } from "../words/translate";
import { protect, restore } from "./literals";

const parser = markdownIt({ linkify: true });
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.normalizeLink = restore;
parser.normalizeLinkText = restore;

export function Markdown({ text }: { text: string }) {
  const nodes = useMemo(() => nodesOf(parser.parse(protect(text), {})), [text]);
  return (
    <div class="prose" dir="auto">
      {nodes}
    </div>
  );
}

/** The parser's tokens are flat: an element is all that stands between its opening and closing. */
function nodesOf(tokens: Token[]): ComponentChild[] {
  const outer: [Token, ComponentChild[]][] = [];
  let nodes: ComponentChild[] = [];
  for (const token of tokens) {
    const closed = token.nesting < 0 && outer.pop();
    if (closed) {
      const [opening, siblings] = closed;
      siblings.push(element(opening, nodes));
      nodes = siblings;
    } else if (token.nesting > 0) {
      outer.push([token, nodes]);
      nodes = [];
    } else {
      nodes.push(leaf(token));
    }
  }
  return nodes;
}

const attribute = (token: Token, name: string) => String(token.attrGet(name) ?? "");

function element(token: Token, children: ComponentChild[]): ComponentChild {
  switch (token.type) {
    case "link_open":
      return <ExternalLink href={attribute(token, "href")}>{children}</ExternalLink>;
    case "heading_open": // the page has the first level
      return h(`h${Math.min(Number(token.tag[1]) + 1, 6)}`, {}, children);
    case "list_item_open":
      return <li value={token.info || undefined}>{children}</li>;
    case "table_open":
      return (
        <div class="table" tabIndex={0}>
          <table>{children}</table>
        </div>
      );
    default:
      return h(token.tag, { "data-align": attribute(token, "style").split(":")[1] }, children);
  }
}

function leaf(token: Token): ComponentChild {
  const text = restore(token.content);
  switch (token.type) {
    case "inline":
      return nodesOf(token.children ?? []);
    case "code_inline":
      return <code>{text}</code>;
    case "fence":
    case "code_block":
      return (
        <pre tabIndex={0}>
          <code>{text.replace(/\n$/, "")}</code>
        </pre>
      );
    case "image":
      return <ExternalLink href={attribute(token, "src")}>{t("Image: {0}", text)}</ExternalLink>;
    case "hr":
      return <hr />;
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return text;
  }
}
