"""The one training loop. It knows no method."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fewlabel.errors import Diverged
from fewlabel.progress import say, track
from fewlabel.rundir import CHECKPOINT, METRICS
from fewlabel.train.checkpoint import Position, save_checkpoint
from fewlabel.train.metrics import MetricsLog
from fewlabel.train.trainer import Trainer

LOG_EVERY_STEPS = 10  # also how often the host waits for the device
CHECKPOINT_EVERY_SECONDS = 60.0
_PACE_STEPS = 30  # the pace is a moving average over at least this many


@dataclass(frozen=True)
class Monitor:
    """Something to measure every so many steps, and at the end. It must change no weight."""

    every: int
    measure: Callable[[], dict[str, float]]


def train(
    trainer: Trainer,
    position: Position,
    folder: Path | None,
    *,
    deadline: float | None = None,
    max_steps: int = 0,
    monitor: Monitor | None = None,
) -> None:
    """Advance `position` to the end of the run, logging and saving in `folder` if given.

    With a `deadline` on the monotonic clock, the number of steps is revised, up to `max_steps`,
    whenever the run would miss it by much.
    """
    log = MetricsLog(folder and folder / METRICS, kept_steps=position.step)
    now = saved = last_log = time.monotonic()
    first_step, pace = position.step, 0.0
    recent: list[dict[str, Tensor]] = []
    with track("Training", start=first_step) as update:
        while position.step < position.steps:
            stride = (1 - position.progress) / (position.steps - position.step)
            # A step's midpoint, so that neither the first nor the last has a rate of zero.
            recent.append(trainer.step(position.step, position.progress + stride / 2))
            position.step += 1
            position.progress += stride
            before, now = now, time.monotonic()
            if deadline is not None:
                window = max(_PACE_STEPS, position.steps // 20)
                pace += (now - before - pace) / min(position.step - first_step, window)
                position.steps = _revised_steps(position, pace, deadline - now, max_steps)
            last = position.step == position.steps
            if monitor and (last or position.step % monitor.every == 0):
                measured = monitor.measure()
                log.append(position.step, measured)
                shown = ", ".join(f"{name} {value:.1%}" for name, value in measured.items())
                say(f"Step {position.step:,}: {shown}")
                last_log += time.monotonic() - now  # measuring is not training time
            if last or position.step % LOG_EVERY_STEPS == 0:
                means = _means(recent, position.step)
                log.append(position.step, means)
                recent.clear()
                position.loss = means["loss"]
                position.seconds += time.monotonic() - last_log
                # Only here, where the losses so far are known to be finite.
                if folder and not last and now - saved >= CHECKPOINT_EVERY_SECONDS:
                    save_checkpoint(folder / CHECKPOINT, trainer, position)
                    saved = now
                last_log = time.monotonic()
            note = "" if position.loss is None else f"loss {position.loss:.3f}"
            update(position.step, position.steps, note)
    if not all(weight.isfinite().all() for weight in trainer.method.parameters()):
        raise _diverged("The weights are", position.step)
    say(f"Trained for {position.step:,} steps.")


def _revised_steps(position: Position, pace: float, seconds_left: float, max_steps: int) -> int:
    affordable = position.step + max(0, int(seconds_left / pace))
    # Early on, one slow step says little about the pace: allow more slack the more is left.
    slack = 0.02 * position.steps + 0.1 * (position.steps - position.step)
    if position.step == position.steps or abs(affordable - position.steps) <= slack:
        return position.steps
    return min(affordable, max_steps)


def _means(recent: list[dict[str, Tensor]], step: int) -> dict[str, float]:
    """The mean metrics of the steps up to `step`, without those that no step could tell."""
    columns = {name: torch.stack([row[name] for row in recent]).cpu() for name in recent[0]}
    if not (finite := columns["loss"].isfinite()).all():
        raise _diverged("The loss is", step - len(recent) + 1 + int(finite.byte().argmin()))
    known = {name: column for name, column in columns.items() if not column.isnan().all()}
    return {name: float(column.nanmean()) for name, column in known.items()}


def _diverged(subject: str, step: int) -> Diverged:
    return Diverged(
        f"{subject} not finite at step {step}, so training stopped. Start again with a lower "
        "learning rate (optimizer.learning_rate) or with --precision float32, in another --out."
    )
