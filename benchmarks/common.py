"""Running the command line as a user does, and timing it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Finished:
    result: dict
    seconds: float
    peak_gigabytes: float  # resident memory, as Linux reports it


def fewlabel(*words: object) -> Finished:
    began = time.monotonic()
    command = [sys.executable, "-m", "fewlabel", *map(str, words), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return Finished(json.loads(output), time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9)


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)
