"""How long a run is, and how many steps go in a dispatch."""

from dataclasses import dataclass

_DISPATCH_SECONDS = 4.0
"""Long enough to hide the host's share, short enough for a signal to be answered soon."""


@dataclass
class Pace:
    """A run of `steps`, or else as many as end by `seconds`, judged from the costs measured so far."""

    epoch_steps: int
    steps: int | None = None
    seconds: float | None = None
    step_seconds: float | None = None
    turn_seconds: float = 0.0
    """Between one epoch and the next: error maps, validation, logs."""
    closing_seconds: float = 0.0
    """After the last step: final validation, the model and the report."""
    guess: int = 2**30
    """The length of a timed run until a step has been timed."""
    _dispatches: int = 0

    def record(self, count: int, seconds: float) -> None:
        self._dispatches += 1
        # The first dispatch compiles.
        if self._dispatches > 1:
            self.step_seconds = 0.8 * (self.step_seconds or seconds / count) + 0.2 * seconds / count

    def reserve(self, now: float, seconds: float) -> None:
        """Lengthen a timed run, if need be, so that `seconds` are left for training."""
        if self.seconds is not None:
            self.seconds = max(self.seconds, now + self.closing_seconds + seconds)

    def _spare(self, now: float) -> float:
        assert self.seconds is not None
        return self.seconds - self.closing_seconds - now

    def turn_pays(self, now: float) -> bool:
        """Whether new error maps would leave at least as long to train on them as they take to make."""
        return self.seconds is None or self._spare(now) >= 2 * self.turn_seconds

    def total(self, step: int, now: float) -> int:
        """The steps in the whole run, `step` of which are done. There is always at least one."""
        if self.steps is not None:
            return self.steps
        spare = self._spare(now)
        if self.step_seconds is None:
            return max(self.guess, step + 1) if spare > 0 else max(step, 1)
        after_epoch = spare - (self.epoch_steps - step % self.epoch_steps) * self.step_seconds - 2 * self.turn_seconds
        turns = max(after_epoch // (self.turn_seconds + self.epoch_steps * self.step_seconds) + 1, 0)
        return step + max(round((spare - turns * self.turn_seconds) / self.step_seconds), 0)

    def count(self, step: int, total: int) -> int:
        """Steps for the next dispatch, which ends with the epoch at the latest."""
        wanted = max(int(_DISPATCH_SECONDS / self.step_seconds), 1) if self.step_seconds else 1
        return min(wanted, self.epoch_steps - step % self.epoch_steps, total - step)

    def seconds_left(self, step: int, total: int, now: float) -> float | None:
        if self.seconds is not None:
            return max(self.seconds - now, 0)
        if self.step_seconds is None:
            return None
        turns = (total - 1) // self.epoch_steps - step // self.epoch_steps
        return (total - step) * self.step_seconds + max(turns, 0) * self.turn_seconds
