"""What AgentScope's runtime put into a history: nobody said it, and most of it is out of date."""

import re
from typing import Literal

from turnlog.importing.files import Node
from turnlog.session.text import to_json

# A reminder tells the time, or what to do in one step, so it would mislead a model later.
# A notice, such as a background task's result, is still true.
Origin = Literal["user", "notice", "reminder"]

_REMINDER = re.compile(r"<current-time>|<system-reminder>You(?: have reached|'re required)")


def origin_of_message(message: Node) -> Origin | None:
    """Where a message came from, if not from whom its role says."""
    metadata = message.value.get("metadata")
    if marked(message, "agentscope_synthetic"):
        delivers = metadata.get("agentscope_reminder_kind") == "task_delivery"
        return "notice" if delivers else "reminder"
    if message.value.get("name") == "long_term_memory":
        return "notice"
    # Java's session log drops the metadata, and only the text tells.
    text = str(message.value.get("content")).strip() if message.has("parentId") else ""
    if text.startswith("<system-reminder>") and text.endswith("</system-reminder>"):
        return "reminder"
    return None


def origin_of_hint(hint: Node) -> Origin:
    """Where a hint block came from. What a user writes during a turn is delivered as one too."""
    label = re.match(r'\{\s*"label":\s*"(\w+)"', str(hint.value.get("source")))
    match label and label[1]:
        case "channel":
            return "user"
        case "System":
            return "reminder"
        case None if _REMINDER.search(to_json(hint.value.get("hint")).decode()):
            return "reminder"
    return "notice"


def marked(node: Node, key: str) -> bool:
    """Whether the metadata of a message or a block has this flag set."""
    metadata = node.value.get("metadata")
    return isinstance(metadata, dict) and str(metadata.get(key)).lower() == "true"
