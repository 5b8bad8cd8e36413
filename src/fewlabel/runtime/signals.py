"""Ctrl-C, SIGTERM and SLURM's warning, SIGUSR1: all are requests to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1")]


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals, to act on when ready. A second Ctrl-C cannot wait."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handled_by(note):
        yield received


def raising_on_signals() -> AbstractContextManager[None]:
    """Treat each like Ctrl-C, so that half-written files are removed on the way out."""
    return _handled_by(signal.default_int_handler)


def ending_on_signals() -> AbstractContextManager[None]:
    """For a wait in compiled code, during which no Python handler would run."""
    return _handled_by(signal.SIG_DFL)


@contextmanager
def _handled_by(handler: Callable[..., object] | signal.Handlers) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in _SIGNALS if allowed}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)
