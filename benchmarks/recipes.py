"""Every paper recipe takes real optimiser steps at a reduced batch, beside what was predicted.

python benchmarks/recipes.py IMAGES [RECIPE ...]

Each recipe runs in a process of its own, so that its peak memory can be read. ViT-L/7 needs 16 GB.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import torch
from common import fewlabel, report

from fewlabel.models.bundle import load_bundle
from fewlabel.recipes.build import random_start

# The encoder's parameters in millions, as published for each architecture.
PUBLISHED = {
    "msn-cifar": 5.4,  # DeiT-Ti's 5.7, less its classifier and larger patches
    "nnclr-cifar": 11.2,  # like the ResNet-50s, without a classifier
    "nnclr-resnet50": 23.5,
    "nnclr-resnet50-multicrop": 23.5,
    "msn-vit-s16": 22,
    "msn-vit-b16": 86,
    "msn-vit-b8": 86,
    "msn-vit-l16": 304,
    "msn-vit-b4": 86,
    "msn-vit-l7": 304,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("recipes", nargs="*", default=list(PUBLISHED))
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1)
    args = parser.parse_args()
    for name in args.recipes:
        words = ["pretrain", args.images, "--recipe", name, "--steps", args.steps]
        words += ["--set", f"batch_size={args.batch_size}"]
        predicted = fewlabel(*words, "--dry-run").result
        with tempfile.TemporaryDirectory() as folder:
            run = fewlabel(*words, "--out", folder)
            learnt = load_bundle(folder).encoder
        recipe = predicted["recipe"]
        start = random_start(
            recipe["architecture"], image_size=recipe["image_size"], seed=0
        ).encoder
        moved = not all(map(torch.equal, start.parameters(), learnt.parameters()))
        parameters = sum(weight.numel() for weight in learnt.parameters())
        del start, learnt
        report(
            recipe=name,
            parameters=parameters,
            loss=run.result["loss"],
            gigaflops_per_image=predicted["flops_per_image"] / 1e9,
            seconds=run.result["images_seen"] / run.result["images_per_second"],
            predicted_seconds=predicted["seconds"],
            peak_gigabytes=run.peak_gigabytes,
            predicted_gigabytes=predicted["memory_bytes"] / 1e9,
        )
        if not moved:
            sys.exit(f"{name}: the step changed no weight.")
        if not math.isclose(parameters / 1e6, PUBLISHED[name], rel_tol=0.02):
            sys.exit(f"{name}: {PUBLISHED[name]} million parameters are published.")


if __name__ == "__main__":
    main()
