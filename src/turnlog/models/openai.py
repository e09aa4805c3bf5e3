"""What `"openai:name"` stands for: Responses at OpenAI itself, and Chat Completions elsewhere."""

from collections.abc import Sequence
from functools import cached_property

from turnlog.models.chat import OpenAIChat
from turnlog.models.protocol import Deltas, Reply, Request
from turnlog.models.responses import OpenAIResponses
from turnlog.session.messages import Message


class OpenAI(OpenAIResponses):
    """The protocol is chosen at first use, because `OPENAI_BASE_URL` is not read until then.

    OpenAI's newer models take tools with reasoning only through Responses, which most of the hosts
    that copy its API do not have.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.id = f"openai:{name}"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        """Make one request, with no retry."""
        generate = self._elsewhere.generate if self._elsewhere else super().generate
        return await generate(request, deltas)

    def check(self, messages: Sequence[Message]) -> None:
        """Refuse media that the chosen protocol has no way to take."""
        check = self._elsewhere.check if self._elsewhere else super().check
        check(messages)

    async def aclose(self) -> None:
        """Close connections. The model may be used again afterwards."""
        await super().aclose()
        if chosen := vars(self).get("_elsewhere"):
            await chosen.aclose()

    @cached_property
    def _elsewhere(self) -> OpenAIChat | None:
        if self.address and self._host.is_at(self._access.named_url()):
            return None
        return OpenAIChat(self.name, settings=self.settings, retry=self.retry)
