"""`embed` with DINOv2-small at 224 px, beside transformers' pipeline; and what masking saves.

python benchmarks/embed.py PHOTOS

Both read the same JPEG files in turns, with their models already loaded.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from common import report
from torch.autograd.graph import saved_tensors_hooks
from transformers import pipeline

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


def embedding(paths: list[str], rounds: int) -> None:
    hardware = select_hardware("cpu")
    dtype = torch.bfloat16 if hardware.bfloat16 else torch.float32
    theirs = pipeline("image-feature-extraction", DEFAULT_START, dtype=dtype, device="cpu")
    ours, int8 = (fewlabel.load(DEFAULT_START, device="cpu", precision=p) for p in ("auto", "int8"))
    cases = {
        "transformers, batch 1": lambda: theirs(paths, pool=True),
        "transformers, batch 8": lambda: theirs(paths, pool=True, batch_size=8),
        "fewlabel": lambda: ours.embed(paths),
        "fewlabel, int8": lambda: int8.embed(paths),
    }
    for name, seconds in in_turns(cases, rounds).items():
        report(embed=name, images_per_second=spread([len(paths) / each for each in seconds]))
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
    args = parser.parse_args()
    embedding([*map(str, sorted(args.photos.rglob("*.jpg")))][: args.images], args.rounds)
    masking(args.rounds)


if __name__ == "__main__":
    main()
