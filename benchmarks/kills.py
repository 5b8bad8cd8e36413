"""A run that is killed twenty times ends with an unbroken run's weights, bit for bit.

python benchmarks/kills.py IMAGES WORK [--method M] [--kills N]

Every other kill waits for a checkpoint to be half written; the rest fall at a random moment,
from start-up on. WORK is a new folder.
"""

import argparse
import random
import subprocess
import sys
import time
from pathlib import Path

from common import fewlabel, report


def half_written(run: Path) -> set[Path]:
    return set(run.glob(".*/checkpoint.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--method", default="msn")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    whole, killed, chance = args.work / "whole", args.work / "killed", random.Random(args.seed)
    words = ["pretrain", args.images, "--init", "none", "--method", args.method, "--device", "cpu"]
    words += ["--steps", args.steps, "--save-every", "0.2s", "--out"]
    unbroken = fewlabel(*words, whole)
    training = unbroken.result["images_seen"] / unbroken.result["images_per_second"]
    life = training / args.kills  # on average half of this, so that the run outlasts the kills
    start_up = fewlabel(*words, whole).seconds  # a finished run only starts and prints
    during_saves = 0
    for kill in range(args.kills):
        command, old = (
            [sys.executable, "-m", "fewlabel", *map(str, words), killed],
            half_written(killed),
        )
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            if kill % 4 == 0:
                time.sleep(chance.uniform(0, start_up))
            else:
                next((line for line in process.stderr if line.startswith("Training")), None)
                time.sleep(chance.uniform(0, life))
            while kill % 2 and process.poll() is None and not half_written(killed) - old:
                time.sleep(0.0002)
            if process.poll() is not None:
                sys.exit(f"The run ended before kill {kill + 1}. Raise --steps.")
            process.kill()
        during_saves += bool(half_written(killed) - old)
    resumed = fewlabel(*words, killed).result["resumed_from_step"]
    names = ("model.safetensors", "metrics.jsonl")
    same = all((whole / name).read_bytes() == (killed / name).read_bytes() for name in names)
    report(kills=args.kills, during_saves=during_saves, last_resumed_from=resumed, identical=same)
    if not same:
        sys.exit("The weights or the metrics differ.")


if __name__ == "__main__":
    main()
