"""The outcome of a deployed run, which the coordinator and every centre list."""

from dataclasses import dataclass

# Values of `Outcome.state`. They are sent to the centres and stored.
OPEN, PAUSED = "open", "paused"
FINISHED, STOPPED, CANCELLED = "finished", "stopped", "cancelled"
CLOSED_STATES = (FINISHED, STOPPED, CANCELLED)
MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class Outcome:
    """The state of a run and its cause. A `PAUSED` run can resume, and a closed one cannot."""

    state: str
    reason: str = ""

    @property
    def is_closed(self) -> bool:
        """Whether the run has ended permanently."""
        return self.state in CLOSED_STATES

    def __str__(self) -> str:
        label = "paused, can resume" if self.state == PAUSED else self.state
        return f"{label}: {self.reason}" if self.reason else label
