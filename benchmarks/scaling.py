"""Start-up time, step time and memory, from 20,000 to 200,000 images.

python benchmarks/scaling.py IMAGES WORK

The collections are hard links to the JPEG files in IMAGES, repeated as needed, so WORK is a new
folder on the same disk. Memory is Linux's RssAnon, which leaves out the mapped cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

from common import report

COUNTS, WARM_UP_STEPS, STEPS, MOST_GROWTH_MEGABYTES = (20_000, 200_000), 20, 300, 300


def link(images: Path, folder: Path, count: int) -> None:
    for number, path in zip(range(count), cycle(sorted(images.rglob("*.jpg"))), strict=False):
        (folder / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        os.link(path, folder / f"{number // 1000:03}" / f"image-{number:06}.jpg")


def measure(images: Path, out: Path, variables: dict[str, str]) -> dict[str, float]:
    """The start of a long run. A short one would decode only the images that it reaches."""
    words = ["pretrain", images, "--out", out, "--init", "none", "--epochs", 100]
    began, peak = time.monotonic(), [0]
    process = subprocess.Popen(
        [sys.executable, "-m", "fewlabel", *map(str, words)],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
    )

    def time_at(step: int) -> float:
        metrics = out / "metrics.jsonl"
        while not (metrics.exists() and f'"step": {step},' in metrics.read_text()):
            if process.poll() is not None:
                sys.exit(process.stderr.read())
            time.sleep(0.05)
        return time.monotonic()

    def watch() -> None:
        with suppress(OSError, IndexError):  # the process has ended
            while True:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]))
                time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    try:
        plan = next(line for line in process.stderr if line.startswith("Training"))
        start_up = time.monotonic() - began
        if f"on {int(images.name):,} images" not in plan:
            sys.exit(f"Only a sample is used: {plan}")
        warm, done = time_at(WARM_UP_STEPS), time_at(WARM_UP_STEPS + STEPS)
    finally:
        process.kill()
        process.communicate()
    return {
        "start_up_seconds": start_up,
        "step_milliseconds": 1000 * (done - warm) / STEPS,
        "megabytes": peak[0] * 1024 / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for count in COUNTS:
        link(args.images, args.work / str(count), count)
    cache = {"FEWLABEL_CACHE": str(args.work / "cache")}
    no_room = {"FEWLABEL_CACHE": str(args.work / "none"), "FEWLABEL_CACHE_LIMIT": "0"}
    cases = {
        "first": (cache, 1),
        "cached": (cache, args.repeats),
        "streamed": (no_room, args.repeats),
    }
    for case, (variables, repeats) in cases.items():
        runs: dict[int, list[dict[str, float]]] = {count: [] for count in COUNTS}
        for repeat in range(repeats):  # in turns, so that both sizes meet the same machine
            for count in COUNTS:
                out = args.work / f"{case}-{count}-{repeat}"
                runs[count].append(measure(args.work / str(count), out, variables))
        for count, each in runs.items():
            report(case=case, images=count, **{k: [round(r[k], 1) for r in each] for k in each[0]})
        few, many = (statistics.median(run["megabytes"] for run in runs[n]) for n in COUNTS)
        if many - few > MOST_GROWTH_MEGABYTES:
            sys.exit(f"Memory grew by {many - few:.0f} MB.")


if __name__ == "__main__":
    main()
