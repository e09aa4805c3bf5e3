"""The queue in which a model's requests wait while its provider limits their rate."""

import asyncio
from collections import deque
from itertools import count

from turnlog.errors import ModelError
from turnlog.models.retry import Retry

SHORTEST_STEP = 0.1
LONGEST_STEP = 2.0

_Key = tuple[int, asyncio.AbstractEventLoop]

# A queue exists only while requests are in it, so a model that is not limited pays nothing.
QUEUES: dict[_Key, "_Queue"] = {}
_arrivals = count()


def is_limited(model: object) -> bool:
    """Whether requests of this model are in a queue."""
    return bool(QUEUES) and (id(model), asyncio.get_running_loop()) in QUEUES


class Place:
    """A request's place among those of its model, which it keeps however often it is refused."""

    def __init__(self, model: object) -> None:
        self.number = next(_arrivals)
        self._model = model
        self._queue: _Queue | None = None
        self._refusals = 0
        self._sent_at: float | None = None

    async def wait(self) -> None:
        """Return when it is this request's turn, or raise the error that the queue gave up on."""
        if self._queue or is_limited(self._model):
            queue = self._join()
            if error := await queue.turn_of(self.number):
                # Each request needs an error of its own, which will be marked with its session.
                raise ModelError(
                    error.message, "rate", status=error.status, retry_after=error.retry_after
                )
            self._sent_at = queue.loop.time()

    def refused(self, error: ModelError, retry: Retry) -> bool:
        """Note that the request met the limit. Returns whether it should be tried again."""
        queue = self._join()
        if self._sent_at is not None:
            queue.step = min(max(queue.loop.time() - self._sent_at, SHORTEST_STEP), LONGEST_STEP)
        # While nothing gets through, no request is to blame, and they all give up together.
        self._refusals += not queue.barren
        hopeless = queue.barren + 2 >= retry.rate_attempts or queue.barren_seconds > retry.max_hint
        queue.pause(retry.rate_pause(error, queue.barren), counted=self._sent_at is not None)
        if hopeless:
            queue.give_up(error)
        return not hopeless and self._refusals < retry.rate_attempts

    def leave(self) -> None:
        """Give the place up."""
        if self._queue:
            self._queue.leave()

    def _join(self) -> "_Queue":
        if self._queue is None:
            key = id(self._model), asyncio.get_running_loop()
            self._queue = QUEUES.get(key) or QUEUES.setdefault(key, _Queue(key))
            self._queue.members += 1
        return self._queue


class _Queue:
    """Lets requests go oldest first, in rounds. A refusal ends the round and begins a pause.

    A round starts with a few more requests than got through in the last one, and then grows by half
    at each step. So the queue finds the provider's limit without being told, and stays near it.

    Attributes:
        barren: How many rounds in a row let nothing through.
        step: How long a refusal takes to arrive, and so how long to wait before sending more.
    """

    def __init__(self, key: _Key) -> None:
        self.loop = key[1]
        self.members = self.barren = 0
        self.step = SHORTEST_STEP
        self._key = key
        self._waiting: deque[tuple[int, asyncio.Future[ModelError | None]]] = deque()
        self._passed = 0
        self._fruitful_at = self.loop.time()
        self._paused = self._has_tried = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def barren_seconds(self) -> float:
        return self.loop.time() - self._fruitful_at if self.barren else 0

    async def turn_of(self, number: int) -> ModelError | None:
        if self._timer is None:
            self._passed += 1
            return None
        turn = self.loop.create_future()
        self._waiting.append((number, turn))
        error: ModelError | None = await turn
        return error

    def pause(self, seconds: float, counted: bool) -> None:
        """End the round. `counted` says that the refused request was one that the queue let go."""
        self._passed -= counted
        until = self.loop.time() + seconds
        if self._timer:
            until = max(until, self._timer.when()) if self._paused else until
            self._timer.cancel()
        self._paused, self._timer = True, self.loop.call_at(until, self._begin_round)

    def give_up(self, error: ModelError) -> None:
        """Fail every waiting request, since each would wait as long again to learn the same."""
        self._admit(len(self._waiting), error)
        self.barren, self._has_tried = 0, False

    def leave(self) -> None:
        self.members -= 1
        if not self.members:
            del QUEUES[self._key]
            if self._timer:
                self._timer.cancel()

    def _begin_round(self) -> None:
        passed = max(self._passed, 0)
        self.barren = self.barren + 1 if self._has_tried and not passed else 0
        if not self.barren:
            self._fruitful_at = self.loop.time()
        self._passed, self._paused, self._has_tried = 0, False, True
        waiting = sorted(self._waiting, key=lambda entry: entry[0])
        if waiting:  # each barren round tries another, in case the oldest is too large to pass
            waiting.insert(0, waiting.pop(self.barren % len(waiting)))
        self._waiting = deque(waiting)
        self._send(passed + passed // 8 + 1)

    def _send(self, size: int = 0) -> None:
        self._admit(size or max(self._passed, 0) // 2 + 1)
        self._timer = self.loop.call_later(self.step * 1.25, self._send) if self._waiting else None

    def _admit(self, size: int, error: ModelError | None = None) -> None:
        while size and self._waiting:
            _, turn = self._waiting.popleft()
            if not turn.done():  # a request may be cancelled while it waits
                turn.set_result(error)
                self._passed += error is None
                size -= 1
