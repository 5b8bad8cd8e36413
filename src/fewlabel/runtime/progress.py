"""Messages and progress on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Protocol

from fewlabel.runtime.context import set_temporarily

LOG_EVERY_SECONDS = 10
_silent = ContextVar("silent", default=False)
_untracked = ContextVar("untracked", default=False)
_listener = ContextVar[Callable[[str, int, int], None] | None]("listener", default=None)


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


def reporting_to(listener: Callable[[str, int, int], None]) -> AbstractContextManager[None]:
    """Send progress here instead: a title, the work done and the total. An error stops the work."""
    return set_temporarily(_listener, listener)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 100 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86_400:,.0f} days"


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
    if listener := _listener.get():
        yield lambda done, total, note="": listener(title, done, total)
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
