"""Real processes, started as a launcher would start them."""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

PATIENCE = 180  # seconds; only a hang takes this long


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_variables(count):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]


@contextmanager
def started(words, variables=({},)):
    """A Python process for each set of variables. None outlives the block."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, words)],
            env=os.environ | {name: str(value) for name, value in own.items()},
            cwd=Path(__file__).parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for own in variables
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@contextmanager
def forked(words, variables=({},), *, narrow=False):
    """Like `started`, for a fewlabel command, without the seconds that its imports take.

    Tests that use it share the xdist group "processes", so that one worker alone pays for those.
    """
    with TemporaryDirectory() as folder:
        processes = [
            _Forked(words, own, Path(folder, str(number)), narrow)
            for number, own in enumerate(variables)
        ]
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.wait()


class _Forked:
    """As much of Popen as the tests use. What it prints is in the files `out` and `err`."""

    def __init__(self, words, variables, stem, narrow):
        self.out, self.err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self.out.touch()
        self.err.touch()
        self.returncode = None
        self.pid = _ask(
            words=[*map(str, words)],
            variables=os.environ | {name: str(value) for name, value in variables.items()},
            streams=[os.devnull, str(self.out), str(self.err)],
            narrow=narrow,
        )

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=PATIENCE):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, self.err.read_text()
            time.sleep(0.01)

    def communicate(self, timeout):
        self.wait(timeout)
        return self.out.read_text(), self.err.read_text()


@cache
def _fork_server():
    server = subprocess.Popen(
        [sys.executable, "fork_server.py"],
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _ask(**request):
    print(json.dumps(request), file=_fork_server().stdin, flush=True)
    return json.loads(_fork_server().stdout.readline())


def ended(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, ended(process)
        assert time.monotonic() < deadline
        time.sleep(0.001)
