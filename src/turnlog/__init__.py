"""turnlog: however a turn ends, the session is whole and true."""

from turnlog.agent import Agent, RunOptions
from turnlog.errors import (
    Conflict,
    IllegalEntry,
    InvalidAnswer,
    InvalidInput,
    InvalidSetup,
    LimitReached,
    MissingExtra,
    ModelError,
    NoOutput,
    PendingCalls,
    SessionBusy,
    StoreError,
    TakenOver,
    TurnlogError,
    UnknownSession,
    WrongKey,
)
from turnlog.models.logged import LoggedRequest
from turnlog.models.protocol import Model, Reply, Request, Settings, ToolSpec
from turnlog.redaction import Redact
from turnlog.reports.rows import Report, ReportRow
from turnlog.runtime.middleware import Ask, Inputs, Middleware, Next, ToolUse
from turnlog.runtime.stream import StartedTurn, Stream
from turnlog.session import events
from turnlog.session.answers import Answer, Approve, Deny, Pending, Provide, Resolve, Unresolved
from turnlog.session.events import Event
from turnlog.session.feedback import Feedback
from turnlog.session.messages import (
    Media,
    Message,
    Source,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
)
from turnlog.session.prices import Price
from turnlog.session.prompts import result_text
from turnlog.session.result import Result, Timer, TurnInfo
from turnlog.session.sent import FailedAttempt
from turnlog.session.usage import Charge
from turnlog.sessions import Sessions
from turnlog.stores.protocol import Batch, Key, SessionInfo, Store
from turnlog.streaming.observers import Observer
from turnlog.tools import Gate, NotDone, OutcomeUnknown, Suspend, Tool, ToolError, Toolset, tool
from turnlog.tools.context import Context
from turnlog.verbs.filters import Filters

__version__ = "0.2.0"

__all__ = [
    "Agent",
    "Answer",
    "Approve",
    "Ask",
    "Batch",
    "Charge",
    "Conflict",
    "Context",
    "Deny",
    "Event",
    "FailedAttempt",
    "Feedback",
    "Filters",
    "Gate",
    "IllegalEntry",
    "Inputs",
    "InvalidAnswer",
    "InvalidInput",
    "InvalidSetup",
    "Key",
    "LimitReached",
    "LoggedRequest",
    "Media",
    "Message",
    "Middleware",
    "MissingExtra",
    "Model",
    "ModelError",
    "Next",
    "NoOutput",
    "NotDone",
    "Observer",
    "OutcomeUnknown",
    "Pending",
    "PendingCalls",
    "Price",
    "Provide",
    "Redact",
    "Reply",
    "Report",
    "ReportRow",
    "Request",
    "Resolve",
    "Result",
    "RunOptions",
    "SessionBusy",
    "SessionInfo",
    "Sessions",
    "Settings",
    "Source",
    "StartedTurn",
    "Store",
    "StoreError",
    "Stream",
    "Suspend",
    "TakenOver",
    "Text",
    "Thinking",
    "Timer",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "ToolSpec",
    "ToolUse",
    "Toolset",
    "TurnInfo",
    "TurnlogError",
    "UnknownSession",
    "Unresolved",
    "Usage",
    "WrongKey",
    "events",
    "result_text",
    "tool",
]
