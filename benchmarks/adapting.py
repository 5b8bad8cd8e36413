"""Adapting DINOv2-small as `fit` does, beside lightly's MSN: five-shot accuracy against seconds.

python benchmarks/adapting.py COLLECTION [--ours STEPS ...] [--theirs STEPS ...] [--seeds N]

COLLECTION has class folders in `train` and `test`. Both train the same blocks of the same start on
a CPU, with the same images, batch, masks, rates and head. Our seconds include the first index.
"""

import argparse
import os
import random
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import peer
import timm
import torch
from collection import Collection, linked
from common import report
from PIL import Image

import fewlabel
from fewlabel.classify.probe import fit_probe
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.options.learning import DEFAULT_START
from fewlabel.recipes.recipe import complete_recipe, stated_settings
from fewlabel.runtime.hardware import select_hardware

SIZE, IMAGES, TEST_IMAGES, DRAWS = 84, 2000, 600, 10
KEYS = {"image_size": SIZE, "batch_size": 64, "augment.vertical_flip": 0.5}
KEYS |= {"frozen_fraction": 0.67, "optimizer.encoder_rate_factor": 0.1, "optimizer.layer_decay": 1}
MASK_RATIO = 0.5


@torch.no_grad()
def five_shot(network: torch.nn.Module, start: Bundle, collection: Collection) -> float:
    """Logistic regression on the class token, as in MSN's paper."""

    def features(paths: list[Path]) -> torch.Tensor:
        pictures = [Image.open(path).convert("RGB").resize((SIZE, SIZE)) for path in paths]
        pixels = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255
        batches = start.preprocessing.normalise(pixels).split(64)
        with select_hardware().autocast():
            return torch.cat([*map(network.eval(), batches)]).float()

    test, truth = features(collection.test), np.array([p.parent.name for p in collection.test])
    scores = []
    for labels in map(collection.draw, range(DRAWS)):
        known = features([collection.train / name for name in labels])
        probe = fit_probe(known, [*labels.values()], plain_mean=True)
        scores.append(np.mean(probe.predict(test) == truth))
    return 100 * np.mean(scores)


def ours(start: Bundle, images: Path, steps: int, seed: int) -> torch.nn.Module:
    with TemporaryDirectory() as scratch:
        os.environ["FEWLABEL_CACHE"], run = f"{scratch}/cache", f"{scratch}/run"
        keys = KEYS | {"msn-nn.mask_ratio": MASK_RATIO}
        fewlabel.pretrain(images, run, recipe="from-index", steps=steps, seed=seed, set=keys)
        return load_bundle(run).encoder


def lightly(start: Bundle, images: Path, steps: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    plain = start.encoder.to_timm(SIZE)
    vit = timm.create_model(plain.name, **plain.arguments | {"num_classes": 0})
    vit.load_state_dict(plain.weights)
    stated = stated_settings(
        "msn-adapt", KEYS | {"msn.mask_ratio": MASK_RATIO, "msn.prototypes": 64}
    )
    recipe = complete_recipe(stated, method=None, from_scratch=False)
    peer.adapt(recipe, vit, images, steps=steps, bfloat16=select_hardware().bfloat16)
    return vit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collection", type=Path)
    parser.add_argument("--ours", type=int, nargs="*", default=[40, 70])
    parser.add_argument("--theirs", type=int, nargs="*", default=[200])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    start, found = load_bundle(DEFAULT_START), defaultdict(list)
    train, test = (
        random.Random(0).sample(sorted((args.collection / part).glob("*/*")), count)
        for part, count in (("train", IMAGES), ("test", TEST_IMAGES))
    )
    runs = [(ours, steps) for steps in args.ours] + [(lightly, steps) for steps in args.theirs]
    with TemporaryDirectory() as scratch:
        collection = Collection(linked({"train": train}, Path(scratch)) / "train", test)
        report(trainer="none", accuracy=five_shot(start.encoder, start, collection))
        for seed in range(args.seeds):
            for trainer, steps in runs:
                began = time.monotonic()
                network = trainer(start, collection.train, steps, seed)
                seconds = time.monotonic() - began
                accuracy = five_shot(network, start, collection)
                found[trainer.__name__, steps].append((seconds, accuracy))
                report(trainer=trainer.__name__, steps=steps, seconds=seconds, accuracy=accuracy)
    for (name, steps), by_seed in found.items():
        (seconds, accuracy), spread = np.mean(by_seed, axis=0), np.std(by_seed, axis=0)[1]
        print(f"| {name} | {steps} | {seconds:.0f} s | {accuracy:.1f} ± {spread:.1f} |")


if __name__ == "__main__":
    main()
