"""When a failed request is tried again."""

from turnlog import backoff
from turnlog.errors import ModelError
from turnlog.session.messages import Record


class Retry(Record, frozen=True):
    """How a failed request is retried: after `delay` seconds, doubled each time, with jitter.

    A provider's own hint comes first, but one longer than `max_hint` ends the retries.

    Attributes:
        attempts: The most tries in all. With 1, not even a rate limit is waited out.
        rate_attempts: The same for tries that meet a rate limit, which are counted apart. The
            default outlasts a limit on each minute, even if the provider gives no hint.
    """

    attempts: int = 3
    delay: float = 0.5
    max_delay: float = 8.0
    max_hint: float = 120.0
    rate_attempts: int = 16

    def pause(self, error: ModelError, attempt: int) -> float | None:
        """Decide what follows a failed attempt.

        Args:
            error: The failure.
            attempt: The attempt's number, from 1.

        Returns:
            Seconds to wait before the next, or `None` to give up.
        """
        if not error.retryable or attempt >= self.attempts:
            return None
        if error.retry_after is not None:
            return error.retry_after if error.retry_after <= self.max_hint else None
        return backoff.pause(attempt, self.delay, self.max_delay)

    def queues(self, error: ModelError) -> bool:
        """Tell a rate limit from other failures.

        Args:
            error: The failure.

        Returns:
            Whether it is waited out in the model's queue.
        """
        return error.kind == "rate" and self.pause(error, 1) is not None

    def rate_pause(self, error: ModelError, barren: int) -> float:
        """Decide how long the model's queue pauses.

        Args:
            error: The latest refusal.
            barren: The number of rounds in which nothing has got through.

        Returns:
            Seconds.
        """
        grown = backoff.pause(barren + 1, self.delay, self.max_delay)
        if error.retry_after is None:
            return grown
        return max(error.retry_after, grown) if barren else error.retry_after
