"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Protocol

from fewlabel.runtime.context import set_temporarily

LOG_EVERY_SECONDS = 20
_silent = ContextVar("silent", default=False)
_untracked = ContextVar("untracked", default=False)


class Update(Protocol):
    def __call__(self, done: int, total: int, note: str = "") -> None: ...


def say(message: str) -> None:
    if not _silent.get():
        print(message, file=sys.stderr, flush=True)


@cache
def say_once(message: str) -> None:
    say(message)


def silence() -> AbstractContextManager[None]:
    return set_temporarily(_silent, True)


def without_progress() -> AbstractContextManager[None]:
    """For a small part of work that is tracked as a whole. Other messages are still shown."""
    return set_temporarily(_untracked, True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 100 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:,.0f} days"


def reachable(done: int, total: int, began: float, deadline: float) -> int:
    """How much of the work will be done by the monotonic `deadline`, at the pace so far."""
    in_time = max(done, 1) * (deadline - began) / (time.monotonic() - began + 1e-6)
    return int(min(total, max(in_time, done)))


@contextmanager
def track(title: str, *, start: int = 0) -> Iterator[Update]:
    """Yield a function to call as work gets done; `start` is what was done before."""
    began = logged = time.monotonic()

    def status(done: int, total: int, note: str) -> str:
        left = (time.monotonic() - began) / max(done - start, 1) * (total - done)
        return ", ".join(filter(None, [f"{done:,}/{total:,}", f"{duration(left)} left", note]))

    def log(done: int, total: int, note: str = "") -> None:
        nonlocal logged
        if time.monotonic() - logged >= LOG_EVERY_SECONDS:
            logged = time.monotonic()
            say(f"{title}: {status(done, total, note)}")

    if _untracked.get():
        yield lambda done, total, note="": None
        return
    if _silent.get() or not sys.stderr.isatty():
        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (TextColumn(title), BarColumn(bar_width=20), TextColumn("{task.description}"))
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=None)

        def draw(done: int, total: int, note: str = "") -> None:
            bar.update(task, completed=done, total=total, description=status(done, total, note))

        yield draw
