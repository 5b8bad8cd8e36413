"""How long `fit` takes beside its budget, on an idle machine and when the load changes midway.

python benchmarks/budget.py IMAGES LABELS [--budgets SECONDS ...] [--loads LOAD ...]

The load is one busy process for each core that this command may use. Every run has an empty cache.
"""

import argparse
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from common import fewlabel, report

from fewlabel.runtime.system import usable_cores
from fewlabel.storage.record import read_record

# The shares of the budget at which the load starts and stops.
LOADS = {"idle": None, "started": (0.5, 10.0), "stopped": (0.0, 0.5)}


@contextmanager
def busy_between(start: float, stop: float) -> Iterator[None]:
    is_over = threading.Event()

    def load() -> None:
        if not is_over.wait(start):
            command = [sys.executable, "-c", "while True: pass"]
            processes = [subprocess.Popen(command) for _ in range(usable_cores())]
            is_over.wait(stop - start)
            for process in processes:
                process.kill()
                process.wait()

    thread = threading.Thread(target=load)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--budgets", type=int, nargs="+", default=[20, 60, 300])
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=[*LOADS])
    args = parser.parse_args()
    for budget in args.budgets:
        for name in args.loads:
            shares = LOADS[name] or (10.0, 10.0)
            with TemporaryDirectory() as work, busy_between(*(each * budget for each in shares)):
                os.environ["FEWLABEL_CACHE"], run = str(Path(work, "cache")), Path(work, "run")
                options = ["--labels", args.labels, "--out", run, "--budget", f"{budget}s"]
                seconds = fewlabel("fit", args.images, *options).seconds
                record = read_record(run)
            report(
                budget=budget,
                load=name,
                seconds=round(seconds, 1),
                steps=record.tuning.steps if record.tuning else 0,
                **record.reading.model_dump(exclude={"seconds"}),
            )


if __name__ == "__main__":
    main()
