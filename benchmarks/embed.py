"""`embed` with DINOv2-small, beside transformers' pipeline; and what masking saves.

python benchmarks/embed.py PHOTOS [--image-size PX]

Both read the same JPEG files in turns, with their models already loaded. The peak memory of each is
that of a process of its own. It needs Linux.
"""

import argparse
import os
import resource
import statistics
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from common import report
from torch.autograd.graph import saved_tensors_hooks

import fewlabel
from fewlabel.augment.masks import random_keep
from fewlabel.options.learning import DEFAULT_START
from fewlabel.recipes.build import random_start
from fewlabel.runtime.hardware import select_hardware


def in_turns(cases: dict, rounds: int) -> dict[str, list[float]]:
    """Seconds for each case, after a round to warm up."""
    seconds = {name: [] for name in cases}
    for _ in range(1 + rounds):
        for name, work in cases.items():
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    return {name: values[1:] for name, values in seconds.items()}


def spread(values: list[float]) -> dict:
    return {"median": statistics.median(values), "range": [min(values), max(values)]}


def theirs(paths: list[str], size: int):
    from transformers import pipeline

    dtype = select_hardware("cpu").dtype
    extract = pipeline("image-feature-extraction", DEFAULT_START, dtype=dtype, device="cpu")
    extract.image_processor = type(extract.image_processor).from_pretrained(
        DEFAULT_START, size={"shortest_edge": size * 8 // 7}, crop_size=size
    )
    return lambda: extract(paths, pool=True, batch_size=8 * 224**2 // size**2)


def ours(paths: list[str], size: int, precision: str, *, cold: bool = False):
    model = fewlabel.load(DEFAULT_START, device="cpu", precision=precision)

    def work() -> None:
        for path in paths if cold else ():
            with Path(path).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        model.embed(paths, image_size=size)

    return work


CASES = {
    "transformers, in batches": theirs,
    "fewlabel": partial(ours, precision="auto"),
    "fewlabel, int8": partial(ours, precision="int8"),
    "fewlabel, int8, files not cached": partial(ours, precision="int8", cold=True),
}


def peak_gigabytes(name: str, paths: list[str], size: int) -> float:
    CASES[name](paths, size)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def embedding(paths: list[str], size: int, rounds: int) -> None:
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = {name: pool.apply(peak_gigabytes, (name, paths, size)) for name in CASES}
    hardware = select_hardware("cpu")
    found = in_turns({name: case(paths, size) for name, case in CASES.items()}, rounds)
    for name, seconds in found.items():
        ratios = [a / b for a, b in zip(found["transformers, in batches"], seconds, strict=True)]
        rates = [len(paths) / each for each in seconds]
        report(embed=name, per_second=spread(rates), ratio=spread(ratios), gigabytes=peaks[name])
    report(hardware=str(hardware), matrix_gigaflops=hardware.flops_per_second() / 1e9)


def masking(rounds: int) -> None:
    """ViT-S/16's anchor pass, forward and back, on 8 images of 224 px."""
    hardware, encoder = (
        select_hardware("cpu"),
        random_start("vit-small/16", image_size=224, seed=0).encoder,
    )
    images, kept_bytes = torch.randn(8, 3, 224, 224), {}
    weights = {weight.untyped_storage() for weight in encoder.parameters()}

    def anchor_pass(ratio: float) -> None:
        kept = set()
        with (
            hardware.autocast(),
            saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()) or t, lambda t: t),
        ):
            features = encoder(images, random_keep(8, 196, ratio, torch.Generator()))
        kept_bytes[ratio] = sum(storage.nbytes() for storage in kept - weights)
        features.sum().backward()

    cases = {ratio: lambda ratio=ratio: anchor_pass(ratio) for ratio in (0, 0.7)}
    for ratio, seconds in in_turns(cases, rounds).items():
        report(masked=ratio, seconds=spread(seconds), activation_megabytes=kept_bytes[ratio] / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image-size", type=int, default=224)
    args = parser.parse_args()
    paths = [*map(str, sorted(args.photos.rglob("*.jpg")))][: args.images]
    embedding(paths, args.image_size, args.rounds)
    masking(args.rounds)


if __name__ == "__main__":
    main()
