"""What differs between machines: the cores and memory that we may use, and the shell's quoting."""

import gc
import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """How many cores this process can keep busy, within the limits of its container or job."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed or 1, *(math.ceil(time / period) for time, period in quotas)])


def usable_memory() -> int:
    """The machine's bytes of memory, or the limit of this process's container or job."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of Linux's control groups that limits this process.

    Version 1 has a tree of groups for each `controller`, and version 2 one tree with no name.
    """
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controller not in controllers.split(","):
            continue
        own = PurePosixPath(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            with suppress(OSError):  # a container does not see the groups above its own
                words = " ".join((folder / file).read_text() for file in files).split()
                if all(word.isdecimal() for word in words):  # no limit is "max" or -1
                    yield [int(word) for word in words]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Around work that makes millions of lasting objects, as importing PyTorch and tracing do.

    Python would spend a fifth of the time on searching them for cycles, again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the new objects count as old, without a search
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def shell_command(words: Iterable[object]) -> str:
    """A command to print, quoted so that it can be pasted into this system's shell."""
    quote = _quoted_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(quote(str(word)) for word in words)


def _quoted_for_windows(word: str) -> str:
    """For both cmd and PowerShell. `subprocess.list2cmdline` would leave their & ; ( ) bare."""
    if re.fullmatch(r"[\w.:\\/=+-]+", word):
        return word
    # A backslash escapes a quote that follows it, unless it is doubled.
    doubled = re.sub(r'(\\+)("|$)', r"\1\1\2", word)
    return '"' + doubled.replace('"', '""') + '"'
