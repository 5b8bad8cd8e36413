"""Training speed beside lightly's, with the same model, views, batch and cores.

python benchmarks/speed.py [WORKLOAD ...] [--images DIR] [--out DIR]

Each trainer has a process of its own. They take turns, and whichever waits is stopped, so that its
loader cannot work ahead on the other's time. Without --images, the JPEG files are crops of the two
photos that come with scikit-learn. It needs Linux or macOS.
"""

import argparse
import json
import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from common import report

WORKLOADS = ("msn-32", "msn-224", "nnclr-32", "nnclr-224")
_TURN_SECONDS = 2.0  # at least; a step is never cut short
_KINDS = {
    "products": r"mm_?$|convolution",
    "softmax": "_softmax|_scaled_dot",
    "norms": "_norm",
    "activations": "gelu|clamp_min|threshold",
    "copies": r"copy_|::cat",
    "sums and scalings": r"::(add|mul|sum|div|sub)",
    "optimiser": "adamw|foreach|Optimizer",
}


def recipe_of(workload: str, batch_size: int | None):
    from fewlabel.recipes.recipe import complete_recipe, stated_settings

    stated = stated_settings(f"bench-{workload}", {"batch_size": batch_size} if batch_size else {})
    return complete_recipe(stated, method=None, from_scratch=True)


def ours(recipe, folder: Path, hardware):
    """Functions that take a step, and that make one batch's views."""
    from itertools import count

    import numpy as np
    import torch

    from fewlabel.data.cache.decoded import decode_once
    from fewlabel.data.images.bands import PICTURES
    from fewlabel.data.images.survey import cached_side, survey
    from fewlabel.data.scan import scan
    from fewlabel.recipes.build import build_trainer, random_start

    images = scan(folder)
    side = cached_side(recipe.image_size, survey(images, PICTURES).short_edge)
    trainer = build_trainer(
        recipe,
        random_start(recipe.architecture, image_size=recipe.image_size, seed=0),
        decode_once(images, side=side, skipped={}),
        batch_size=recipe.batch_size,
        hardware=hardware,
        seed=0,
    )
    numbers, generator = count(), torch.Generator()

    def views():
        rows = np.random.choice(len(images), recipe.batch_size)
        for view in trainer.batches.make(rows, trainer.method.views, generator).views:
            view.through(lambda pixels: pixels)

    return lambda: trainer.step(next(numbers), 0.01), views


def shares_of_time(step) -> dict[str, float]:
    """A step's time on the CPU, by kind of operation."""
    import torch

    with torch.profiler.profile() as profile:
        step()
    seconds = Counter()
    for event in profile.key_averages():
        kind = next((kind for kind, names in _KINDS.items() if re.search(names, event.key)), "rest")
        seconds[kind] += event.self_cpu_time_total
    return {kind: round(own / seconds.total(), 3) for kind, own in seconds.most_common()}


def serve(workload: str, folder: str, batch_size: int | None, trainer: str, options: dict) -> None:
    """Answer each line on standard input with a timing of that work."""
    import torch

    from fewlabel.runtime.hardware import select_hardware

    recipe = recipe_of(workload, batch_size)
    if trainer == "fewlabel":
        hardware = replace(select_hardware(), compiles=options["compiles"])
        step, views = ours(recipe, Path(folder), hardware)
    else:
        import peer

        step, views = peer.workload(recipe, Path(folder), **options)
    cuda = torch.cuda.is_available()
    for line in sys.stdin:
        if line.strip() == "profile":
            report(**shares_of_time(step))
            continue
        work, began, batches = {"step": step, "views": views}[line.strip()], time.perf_counter(), 0
        while time.perf_counter() - began < _TURN_SECONDS:
            work()
            batches += 1
        if cuda:
            torch.cuda.synchronize()
        rate = batches * recipe.batch_size / (time.perf_counter() - began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        for worker in psutil.Process().children():
            with suppress(psutil.Error):
                peak += worker.memory_full_info().uss
        report(rate=rate, bytes=torch.cuda.max_memory_allocated() if cuda else peak)


class Contestant:
    def __init__(self, *job) -> None:
        self.trainer, self.options, self.bytes = job[-2], job[-1], 0
        command = [sys.executable, __file__, "--serve", json.dumps(job)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, text=True, start_new_session=True, **pipes)

    def ask(self, work: str) -> dict:
        os.killpg(self.process.pid, signal.SIGCONT)
        print(work, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline() or sys.exit(f"{self.trainer} failed."))
        os.killpg(self.process.pid, signal.SIGSTOP)
        return answer

    def turn(self, work: str) -> float:
        answer = self.ask(work)
        self.bytes = answer["bytes"]
        return answer["rate"]

    def end(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def contestants(*job):
    started = []

    def start(trainer: str, **options) -> Contestant:
        started.append(Contestant(*job, trainer, options))
        started[-1].turn("step")  # to warm up, and to compile
        return started[-1]

    try:
        yield start
    finally:
        for each in started:
            each.end()


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def measure(workload: str, folder: Path, args) -> dict:
    from fewlabel.methods.base import Setup
    from fewlabel.models.architectures import named_spec
    from fewlabel.recipes.cost import count_cost
    from fewlabel.runtime.hardware import select_hardware

    hardware, recipe = select_hardware(), recipe_of(workload, args.batch_size)
    size, cores = recipe.image_size, os.cpu_count()
    setup = Setup(size, recipe.batch_size, 1000, recipe.augment)
    cost = count_cost(
        recipe, named_spec(recipe.architecture, image_size=size), setup, bfloat16=False
    )
    with contestants(workload, str(folder), args.batch_size) as start:

        def trial(options: dict) -> float:
            tried = start("lightly", **options)
            rate = tried.turn("step")
            tried.end()  # two at once might not fit the memory
            return rate

        # Emulated bfloat16 is many times slower, and on a GPU with native support so is float32.
        precisions = {hardware.bfloat16, hardware.bfloat16 and hardware.device.type == "cuda"}
        counts = (0, cores) if cores < 8 else (cores // 2, cores)
        best = max(({"bfloat16": p, "workers": n} for p in precisions for n in counts), key=trial)
        compiles = hardware.can_compile and not args.eager
        both = [start("fewlabel", compiles=compiles), start("lightly", **best)]
        steps, views, matrix = [], [], []
        for _ in range(args.rounds):
            steps.append([each.turn("step") for each in both])
            matrix.append(hardware.flops_per_second())
        peaks = [each.bytes for each in both]  # before the views alone start more workers
        for _ in range(1 + args.rounds):
            views.append([each.turn("views") for each in both])
        del views[0]
        shares = both[0].ask("profile")
    result = {"workload": workload, "batch_size": recipe.batch_size, "hardware": str(hardware)}
    for number, each in enumerate(both):
        result[each.trainer] = {
            **each.options,
            "images_per_second": spread([pair[number] for pair in steps]),
            "views_per_second": spread([pair[number] for pair in views]),
            "peak_gigabytes": peaks[number] / 1e9,
        }
    rate, view_rate = (statistics.median(pair[0] for pair in each) for each in (steps, views))
    return result | {
        "ratio": spread([a / b for a, b in steps]),
        "views_ratio": spread([a / b for a, b in views]),
        "shares_of_time": shares,
        "views_share_of_step": rate / view_rate,
        # Counted as direct convolutions, though in float32 the ResNets use fewer multiplications.
        "gigaflops_per_image": cost.flops_per_image / 1e9,
        "matrix_gigaflops_per_second": spread([each / 1e9 for each in matrix]),
        "share_of_matrix_rate": rate * cost.flops_per_image / statistics.median(matrix),
    }


def write_crops(folder: Path, side: int, count: int = 1024) -> Path:
    import random

    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, chance = [*map(Image.fromarray, load_sample_images().images)], random.Random(0)
    folder.mkdir()
    for number in range(count):
        left, top = chance.randrange(240), chance.randrange(120)
        crop = photos[number % 2].crop((left, top, left + 400, top + 300))
        crop.resize((32, 32) if side == 32 else (500, 375)).save(
            folder / f"{number}.jpg", quality=90
        )
    return folder


def plot(results: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.6 * len(results) + 0.5, 5), layout="constrained")
    names, colours = ["lightly", "fewlabel"], ["#9aa5b1", "#1f6feb"]
    grid = figure.subplots(2, len(results), squeeze=False)
    for (top, bottom), result in zip(grid.T, results, strict=True):
        rates = [result[name]["images_per_second"] for name in names]
        errors = [[abs(rate[end] - rate["median"]) for rate in rates] for end in ("low", "high")]
        top.bar(names, [rate["median"] for rate in rates], yerr=errors, color=colours)
        share, ratio = result["share_of_matrix_rate"], result["ratio"]["median"]
        top.set_title(f"{result['workload']}: {ratio:.2f} times\n{share:.0%} of the matrix rate")
        bottom.bar(names, [result[name]["peak_gigabytes"] for name in names], color=colours)
    grid[0, 0].set_ylabel("images a second")
    grid[1, 0].set_ylabel("peak memory, GB")
    figure.supxlabel(results[0]["hardware"])
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--images", type=Path, help="JPEG files for every workload")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="in place of the recipes'")
    parser.add_argument("--eager", action="store_true", help="as in a short run: no compiling")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.serve)
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    with TemporaryDirectory() as scratch:
        os.environ["FEWLABEL_CACHE"] = scratch
        for workload in args.workloads:
            side = recipe_of(workload, None).image_size
            folder = args.images or write_crops(Path(scratch) / workload, side)
            results.append(measure(workload, folder, args))
            report(**results[-1])
            (args.out / "speed.json").write_text(json.dumps(results, indent=2))
    plot(results, args.out / "speed.png")


if __name__ == "__main__":
    main()
