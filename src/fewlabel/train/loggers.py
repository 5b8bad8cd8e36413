"""Sending the metrics to TensorBoard and to Weights & Biases."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fewlabel.errors import InputError, first_line
from fewlabel.runtime.files import atomic

Write = Callable[[int, Mapping[str, float]], None]


@dataclass(frozen=True)
class LoggedRun:
    """The run that is logged, and where it goes on from."""

    folder: Path
    steps_taken: int = 0
    settings: dict[str, Any] = field(default_factory=dict)


@contextmanager
def _tensorboard(run: LoggedRun) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(run.folder / "tensorboard", purge_step=run.steps_taken + 1) as writer:

        def write(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield write


@contextmanager
def _wandb(run: LoggedRun) -> Iterator[Write]:
    import wandb

    id_file = run.folder / "wandb" / "id"
    if not id_file.exists():
        with atomic(id_file) as scratch:
            scratch.write_text(secrets.token_hex(8))
    try:
        session = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "fewlabel"),
            name=os.environ.get("WANDB_NAME", run.folder.absolute().name),
            id=id_file.read_text(),
            resume="allow",
            dir=run.folder,
            config=run.settings,
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases did not start: {first_line(error)} Run `wandb login`, or set "
            "WANDB_MODE=offline."
        ) from error
    # Its own step count cannot go back, as ours does on a resume.
    session.define_metric("*", step_metric="step")
    status = 1
    try:
        yield lambda step, values: session.log({"step": step, **values})
        status = 0
    finally:
        session.finish(status)


LOGGERS = {"tensorboard": _tensorboard, "wandb": _wandb}
