"""What a tool, a middleware or an instructions function knows of its run, and may ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any, Generic, NoReturn, overload

from typing_extensions import TypeVar

from turnlog.models.logged import LoggedRequest
from turnlog.models.protocol import Reply, Request
from turnlog.session.answers import Answer
from turnlog.session.messages import Message, Usage
from turnlog.stores.protocol import Key, Store

DepsT = TypeVar("DepsT", default=Any)
T = TypeVar("T")


class Context(ABC, Generic[DepsT]):
    """The run, as seen from inside. A tool's parameter of this type is injected and hidden.

    Attributes:
        call_id: The id of the call, inside a tool or `on_acting`. It stays the same when a call is
            run again, so it serves as an idempotency key.
        store: Where the session lives.
        parent: In a sub-agent, the context of the call that it runs for.
    """

    session: str
    user: str
    call_id: str | None
    store: Store
    parent: "Context[Any] | None"

    @property
    @abstractmethod
    def deps(self) -> DepsT:
        """The application's own objects."""

    @property
    @abstractmethod
    def agent(self) -> str:
        """The name of the agent that runs."""

    @property
    def root(self) -> "Context[Any]":
        """The context of the session's own agent: this one, except in a sub-agent."""
        return self.parent.root if self.parent else self

    @property
    def replaying(self) -> bool:
        """Whether this is a replay of a stored turn, which should have no effect on the world."""
        return False

    @property
    @abstractmethod
    def inputs(self) -> Sequence[str | Message | Answer]:
        """The run's inputs, as they left `on_agent`. Empty until they have."""

    @property
    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Small JSON values that last with the session. A change is saved with the next commit."""

    @property
    @abstractmethod
    def labels(self) -> dict[str, str]:
        """A copy of the session's labels."""

    @property
    def tenant(self) -> dict[str, str]:
        """The labels of the scope in which the session began, or none if it began outside any.

        Users of one name in two tenants are two people, so key what you keep of one by this too.
        """
        return {}

    async def user_key(self, part: str) -> Key:
        """Name a log of this user in this tenant, which outlasts their sessions until `erase_user`.

        Args:
            part: Which of the user's logs it is, in ASCII.

        Returns:
            Its key in `store`.
        """
        return Key.of_user(self.user, part, self.tenant)

    @abstractmethod
    def label(self, /, **values: str | int) -> None:
        """Give the session labels, by which it can be found. They are saved with the next commit.

        Args:
            **values: The labels' names and values.

        Raises:
            InvalidInput: It would change a label that came from a scope.
        """

    @property
    @abstractmethod
    def messages(self) -> list[Message]:
        """The conversation as the model sees it now."""

    @property
    @abstractmethod
    def tool_names(self) -> list[str]:
        """The names of the run's tools. Those of toolsets are known once `on_agent` has gone on."""

    @property
    @abstractmethod
    def terminal_tools(self) -> list[str]:
        """Those of `tool_names` that are terminal, apart from the one that `output=` adds."""

    @property
    @abstractmethod
    def usage(self) -> Usage:
        """What the turn has spent so far."""

    @property
    @abstractmethod
    def context_tokens(self) -> int:
        """The provider's count for the latest request and its reply, or 0 if there is none."""

    @property
    def guards_stream(self) -> bool:
        """Whether `on_output` is given a reply's text while the model is still writing it."""
        return False

    @abstractmethod
    def stop(self, reason: str | None = None) -> None:
        """End the turn as `stopped`, once the calls that are running have settled.

        Args:
            reason: Why. It becomes the result's `stop_reason`.
        """

    @abstractmethod
    def limit(self, reason: str, *, owner: object = None) -> NoReturn:
        """End the turn as `limit`, once the calls that are running have settled.

        Args:
            reason: Which limit was reached. It becomes the result's `stop_reason`.
            owner: The middleware whose limit it is. In a sub-agent, the turns above end too, up to
                that of the agent that lists it. By default, those end that `stop` would end.

        Raises:
            LimitReached: Always, so that whoever made the request goes no further.
        """

    @abstractmethod
    def progress(self, message: Any, done: float | None = None, total: float | None = None) -> None:
        """Send the stream a `tool_progress` event. It is not stored.

        Args:
            message: What the tool is doing, as text or JSON.
            done: How much is done.
            total: How much there is in all.
        """

    @abstractmethod
    def compact(self, summary: str, upto: int) -> None:
        """From `on_reasoning`: show the model a summary in place of older messages from now on.

        Args:
            summary: The text that the model reads instead.
            upto: The summary replaces `messages[:upto]`.

        Raises:
            IllegalEntry: That would separate a call from its result.
        """

    @abstractmethod
    async def ask(self, request: Request) -> Reply:
        """Make a side request. It is retried and counted, but neither shown nor stored.

        It passes `on_model_call`. From `on_reasoning` it first passes that position of the
        middleware listed later, so that their choice of model holds for it too.

        Args:
            request: What to send. Give it a `purpose`, under which its cost is counted.

        Returns:
            The model's reply.

        Raises:
            ModelError: The provider failed after retries.
            LimitReached: A budget does not allow the request.
        """

    @abstractmethod
    async def history(self) -> list[Message]:
        """Read the whole conversation.

        Returns:
            The messages, including those that a compaction has taken out of `messages`.
        """

    async def last_request(self) -> LoggedRequest | None:
        """Read what the model saw for its latest stored reply. This reads the whole log.

        Returns:
            That request, if the log has one.
        """
        return None

    @abstractmethod
    async def schedule(
        self,
        text: str,
        *,
        after: float | timedelta,
        key: str | None = None,
        unless_reply: bool = False,
    ) -> str:
        """Set a timer that wakes the agent with this text. In a tool, it is stored with the result.

        Args:
            text: The application's words to the model, such as "Ask whether the parcel came."
            after: Seconds from now.
            key: Names the timer. One with the same key is replaced.
            unless_reply: Drop it when the user next writes.

        Returns:
            The timer's key.
        """

    @abstractmethod
    async def unschedule(self, key: str) -> None:
        """Drop a timer of the session, if it is set.

        Args:
            key: The timer's key.
        """

    @overload
    async def step(self, name: str, function: Callable[..., Awaitable[T]], *args: Any) -> T: ...
    @overload
    async def step(self, name: str, function: Callable[..., T], *args: Any) -> T: ...
    @abstractmethod
    async def step(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """In a resumable tool: run `function(*args)` once, however often the body is entered.

        Args:
            name: Names the step in the log. A name that comes up again is a further step.
            function: The work to do, sync or async.
            *args: Its arguments.

        Returns:
            Its value as the log has it: as the function's annotated type, or else as JSON.

        Raises:
            InvalidInput: The tool is not resumable.
            ToolError: The step had failed, when the body was entered before.
        """

    @abstractmethod
    async def input(
        self,
        prompt: str,
        type: type[T] | dict[str, Any] = ...,
        *,
        role: str | None = "user",
        expires_in: float | None = None,
        remind_after: float | None = None,
    ) -> T:
        """In a resumable tool: ask a question. The call waits, and is then entered again.

        Args:
            prompt: The question.
            type: What the answer must be: a type, `str` by default, or a JSON Schema.
            role: Who is to answer, as for a `Gate`.
            expires_in: Seconds after which the call is settled `expired`.
            remind_after: Seconds after which an unanswered question gives a `reminder` event.

        Returns:
            The answer, validated as `type`.

        Raises:
            InvalidInput: The tool is not resumable, or this is inside a step.

        Examples:
            ```python
            @tool(resumable=True)
            async def change_flight(ctx: Context, flight: str) -> str:
                if not await ctx.input("The change costs $50. Go ahead?", bool):
                    return "The customer declined."
                return await ctx.step("rebook", lambda: f"You are on {flight}.")
            ```
        """

    def allow_questions(self) -> list[Any]:
        """For a toolset whose body learns only as it runs that it has to ask, as MCP's does.

        It may then use `step` and `input`, but is not entered again after a crash.

        Returns:
            The values of the steps that it has finished, in order.
        """
        return []

    def outlived_by(self, thread: Callable[[], Awaitable[Any]]) -> None:
        """For `Tool.invoke`: say that the call was given up while its thread still runs.

        Args:
            thread: Waits for the thread, and gives what the tool returned.
        """
