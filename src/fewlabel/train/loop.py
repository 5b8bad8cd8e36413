"""The one training loop. It knows no method."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fewlabel.errors import Collapsed, Diverged
from fewlabel.runtime.progress import say, track
from fewlabel.runtime.signals import deferring_signals
from fewlabel.train.checkpoint import Position
from fewlabel.train.health import effective_rank
from fewlabel.train.run_log import RunLog
from fewlabel.train.trainer import Trainer

LOG_EVERY_STEPS = 10  # also how often the host waits for the device
_PACE_STEPS = 30  # the pace is a moving average over at least this many
_WARN_AFTER_STEPS = 20  # of collapse
_STOP_AFTER_STEPS, _STOP_AFTER_SHARE = 100, 0.02  # whichever is longer, since some runs recover


@dataclass(frozen=True)
class Monitor:
    """Something to measure every so many steps, and at the end. It must change no weight."""

    every: int
    measure: Callable[[], dict[str, float]]


class _Decision(NamedTuple):
    """What follows a step."""

    save: bool
    interrupted: bool
    collapsed: bool


def train(
    trainer: Trainer,
    position: Position,
    run_log: RunLog | None = None,
    *,
    deadline: float | None = None,
    max_steps: int = 0,
    monitor: Monitor | None = None,
    finish_collapsed: bool = False,
) -> None:
    """Advance `position` to the end of the run, with checkpoints and health checks in a `run_log`.

    With a `deadline` on the monotonic clock, the number of steps is revised, up to `max_steps`,
    whenever the run would miss it by much.
    """

    def gives_up() -> bool:
        patience = max(_STOP_AFTER_STEPS, _STOP_AFTER_SHARE * position.steps)
        if position.step == position.steps:
            patience = 0
        return not finish_collapsed and position.health.collapsed_for(position.step, patience)

    first_step, pace = position.step, 0.0
    warm = first_step + trainer.hardware.compiles  # the step that compiles says nothing of the pace
    with deferring_signals() as signals, track("Training", start=first_step) as update:
        bookkeeper, now = _Bookkeeper(trainer, position, run_log), time.monotonic()

        def agree() -> _Decision:
            """A signal on any process stops all. The first decides on saving and on a collapse."""
            save = bool(run_log and run_log.save_is_due())
            each = trainer.processes.gather(_Decision(save, bool(signals), gives_up()))
            return each[0]._replace(interrupted=any(one.interrupted for one in each))

        decision = agree()
        while position.step < position.steps and not (decision.interrupted or decision.collapsed):
            bookkeeper.take_step()
            steps, before, now = position.steps, now, time.monotonic()
            if deadline is not None and position.step > warm:
                window = max(_PACE_STEPS, position.steps // 20)
                pace += (now - before - pace) / min(position.step - warm, window)
                steps = _revised_steps(position, pace, deadline - now, max_steps)
            position.steps = trainer.processes.from_first(steps)
            last = position.step == position.steps
            if monitor and (last or position.step % monitor.every == 0):
                bookkeeper.measure(monitor)
            if last or position.step % LOG_EVERY_STEPS == 0:
                bookkeeper.log()
            decision = agree()
            if decision.save and not last:
                bookkeeper.close(save=True)
            note = "" if position.loss is None else f"loss {position.loss:.3f}"
            update(position.step, position.steps, note)
        bookkeeper.close(save=decision.interrupted or decision.collapsed)
    if decision.interrupted and run_log:
        say(f"Saved after step {position.step:,} of {position.steps:,}.")
    if decision.interrupted or signals:
        raise KeyboardInterrupt
    if decision.collapsed:
        raise Collapsed(
            f"{describe_collapse(trainer, position)} Training stopped at step {position.step:,}. "
            "Start again in another --out or, if the alarm is false, add --finish-collapsed."
        )
    say(f"Trained for {position.step:,} steps.")


def describe_collapse(trainer: Trainer, position: Position) -> str:
    health = position.health
    advice = trainer.method.collapse_advice()
    return f"The run has collapsed since step {health.since:,}: {health.symptom}. {advice}"


class _Bookkeeper:
    """Takes steps, and keeps `position` and the run's log up to date with them."""

    def __init__(self, trainer: Trainer, position: Position, run_log: RunLog | None) -> None:
        self.trainer, self.position, self.run_log = trainer, position, run_log
        self._on_device: list[dict[str, Tensor]] = []
        self._since, self._warned = time.monotonic(), False

    def take_step(self) -> None:
        position = self.position
        stride = (1 - position.progress) / (position.steps - position.step)
        # A step's midpoint, so that neither the first nor the last has a rate of zero.
        midpoint = position.progress + stride / 2
        self._on_device.append(self.trainer.step(position.step, midpoint))
        position.step += 1
        position.progress += stride
        if position.step == 1 and self.run_log:
            self._fetch()
            position.health.note({"feature_rank": effective_rank(self.trainer.features)})

    def measure(self, monitor: Monitor) -> None:
        self._fetch()
        measured = monitor.measure()
        if self.run_log:
            self.run_log.log(self.position.step, measured)
        shown = ", ".join(f"{name} {value:.1%}" for name, value in measured.items())
        say(f"Step {self.position.step:,}: {shown}")
        self._since = time.monotonic()  # measuring is not training time

    def log(self) -> None:
        self._fetch()
        position, rows = self.position, self.position.unlogged
        names = dict.fromkeys(name for row in rows for name in row)
        means = {name: statistics.fmean(r[name] for r in rows if name in r) for name in names}
        rows.clear()
        position.loss = means["loss"]
        if self.run_log:
            means["feature_rank"] = effective_rank(self.trainer.features)
            self.run_log.log(position.step, means)
        if self.run_log and self.run_log.checks_health:
            position.health.check(position.step, means)
            collapsed = position.health.collapsed_for(position.step, _WARN_AFTER_STEPS)
            if collapsed and not self._warned:
                say(f"Warning: {describe_collapse(self.trainer, position)}")
            self._warned = collapsed

    def close(self, *, save: bool) -> None:
        """Check all that the steps so far have done. Only a sound state replaces a checkpoint."""
        self._fetch()
        method = self.trainer.method
        if not torch.stack([t.isfinite().all() for t in method.state_dict().values()]).all():
            raise _diverged("The weights are", self.position.step)
        for found in self.trainer.processes.gather(self.trainer.images.unreadable):
            self.position.skipped.update(found)
        if save and self.run_log:
            self.run_log.save(self.trainer, self.position)
        self._since = time.monotonic()

    def _fetch(self) -> None:
        """Wait for the steps' metrics, leaving out those that a step could not tell."""
        position, waiting = self.position, self._on_device
        if not waiting:
            return
        columns = {
            name: torch.stack([row[name] for row in waiting]).tolist() for name in waiting[0]
        }
        for index, step in enumerate(range(position.step - len(waiting), position.step)):
            row = {
                name: each[index] for name, each in columns.items() if math.isfinite(each[index])
            }
            if "loss" not in row:
                raise _diverged("The loss is", step + 1)
            position.unlogged.append(row)
            position.health.note(row)
        waiting.clear()
        began, self._since = self._since, time.monotonic()
        position.seconds += self._since - began


def _revised_steps(position: Position, pace: float, seconds_left: float, max_steps: int) -> int:
    affordable = position.step + max(0, int(seconds_left / pace))
    # Early on, one slow step says little about the pace: allow more slack the more is left.
    slack = 0.02 * position.steps + 0.1 * (position.steps - position.step)
    if position.step == position.steps or abs(affordable - position.steps) <= slack:
        return position.steps
    return min(affordable, max_steps)


def _diverged(subject: str, step: int) -> Diverged:
    return Diverged(
        f"{subject} not finite at step {step}, so training stopped. Start again with a lower "
        "learning rate (optimizer.learning_rate) or with --precision float32, in another --out."
    )
