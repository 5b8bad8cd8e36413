"""The one training loop. It knows no method."""

import json
import time
from pathlib import Path

import torch
from torch import Tensor

from fewlabel.errors import TrainingError
from fewlabel.progress import say, track
from fewlabel.rundir import CHECKPOINT, METRICS
from fewlabel.train.checkpoint import Position, save_checkpoint
from fewlabel.train.trainer import Trainer

LOG_EVERY_STEPS = 10  # also how often the host waits for the device
CHECKPOINT_EVERY_SECONDS = 60.0
_PACE_STEPS = 30  # the pace is a moving average over at least this many


def train(
    trainer: Trainer, position: Position, folder: Path, *, deadline: float | None, max_steps: int
) -> None:
    """Advance `position` to the end of the run, logging and saving in `folder`.

    With a `deadline` on the monotonic clock, the number of steps is revised, up to `max_steps`,
    whenever the run would miss it by much.
    """
    _forget_metrics_after(folder / METRICS, position.step)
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
            if position.step % LOG_EVERY_STEPS == 0 or position.step == position.steps:
                position.loss = _log(recent, position.step, folder / METRICS)
                recent.clear()
                position.seconds += time.monotonic() - last_log
                # Only here, where the losses so far are known to be finite.
                if position.step < position.steps and now - saved >= CHECKPOINT_EVERY_SECONDS:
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


def _log(recent: list[dict[str, Tensor]], step: int, path: Path) -> float:
    """Append the mean metrics of the steps up to `step`, and return their loss."""
    columns = {name: torch.stack([row[name] for row in recent]).cpu() for name in recent[0]}
    if not (finite := columns["loss"].isfinite()).all():
        raise _diverged("The loss is", step - len(recent) + 1 + int(finite.byte().argmin()))
    means = {name: float(column.mean()) for name, column in columns.items()}
    with path.open("a") as file:
        file.write(json.dumps({"step": step, **means}) + "\n")
    return means["loss"]


def _forget_metrics_after(path: Path, step: int) -> None:
    """Drop the lines of steps that a resumed run takes again."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    path.write_text("".join(lines[: step // LOG_EVERY_STEPS]))


def _diverged(subject: str, step: int) -> TrainingError:
    return TrainingError(
        f"{subject} not finite at step {step}, so training stopped. Start again in another "
        "--out with a lower optimizer.learning_rate, or with --precision float32."
    )
