"""What a run leaves in its folder as it goes: metrics and checkpoints."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fewlabel.runtime.process_group import current_group, on_first
from fewlabel.runtime.run_files import CHECKPOINT, METRICS
from fewlabel.train.checkpoint import Position, save_checkpoint
from fewlabel.train.loggers import LOGGERS, LoggedRun, Write
from fewlabel.train.metrics import MetricsLog
from fewlabel.train.trainer import Trainer

USUAL_SAVE_SECONDS = 60.0  # between checkpoints
_SAVING_SHARE = 0.05  # of the time, at most, unless the user has chosen


@dataclass
class RunLog:
    folder: Path
    writers: Sequence[Write]
    save_every: float | None  # seconds
    checks_health: bool = True
    _next_save: float = 0.0

    def __post_init__(self) -> None:
        self._next_save = time.monotonic() + (self.save_every or USUAL_SAVE_SECONDS)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for write in self.writers:
            write(step, values)

    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, trainer: Trainer, position: Position) -> None:
        began = time.monotonic()
        on_first(save_checkpoint)(self.folder / CHECKPOINT, trainer, position)
        usual = max(USUAL_SAVE_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)
        self._next_save = time.monotonic() + (self.save_every or usual)


@contextmanager
def open_run_log(
    logged: LoggedRun, *, loggers: Sequence[str] = (), save_every: float | None = None
) -> Iterator[RunLog]:
    """Only the first process writes."""
    if current_group().rank:
        yield RunLog(logged.folder, [], save_every)
        return
    with ExitStack() as stack:
        log = MetricsLog(logged.folder / METRICS, kept_steps=logged.steps_taken)
        others = [stack.enter_context(LOGGERS[name](logged)) for name in dict.fromkeys(loggers)]
        yield RunLog(logged.folder, [log.append, *others], save_every)
