"""What reading features in 8-bit integers costs `fit` in accuracy, on the same images and views.

python benchmarks/int8.py DATA WORK [--only NAME ...] [--images N] [--image-size PX]

Each precision learns from the same training images, and labels others of them in the precision
that `predict` has. No test image is read.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
from collection import DEVELOPMENT, SHOTS, UNSEEN, open_collection
from common import report

from fewlabel.classify.alarm import with_alarm
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.scan import scan
from fewlabel.features.store import FeatureStore
from fewlabel.index.build import quick_index
from fewlabel.options.learning import FitOptions
from fewlabel.recipes.settings import resolve_settings
from fewlabel.runtime.hardware import select_hardware

AMPLE_SECONDS = 1e6


def compare(train: Path, args) -> dict:
    every = scan(train)
    names = random.Random(0).sample(sorted(every), min(len(every), args.images * 3 // 2))
    judged, taught = ({n: every[n] for n in part} for part in np.split(names, [len(names) // 3]))
    labels, truth = (np.array([n.partition("/")[0] for n in part]) for part in (taught, judged))
    options = FitOptions(train, {}, Path(), steps=0, image_size=args.image_size, seed=0)
    quick, found = FeatureStore(select_hardware(), quick=True), {}
    # Not `quick.exact()`, whose index the cache would hand to `quick` as well.
    floats = FeatureStore(replace(quick.hardware, may_use_int8=False))
    for name, store in {"floats": floats, "int8": quick}.items():
        index = quick_index(taught, options, resolve_settings(options), store, AMPLE_SECONDS)
        new, found[name] = floats.read(index.model, judged).features, []
        for draw in range(args.draws):
            order = np.random.default_rng(draw).permutation(len(labels))
            rows = np.concatenate([order[labels[order] == c][:SHOTS] for c in np.unique(labels)])
            spaces = [space.starting_with(rows.tolist()) for space in index.spaces]
            classifier = SelfTraining(spaces, labels[rows].tolist()).fit()
            found[name].append(100 * np.mean(classifier.predict(new) == truth))
        rings = with_alarm(classifier, index.features).alarm.excess(new) > 0
        found[f"{name}, false alarms"] = 100 * rings.double().mean().item()
    found["change"] = np.subtract(found["int8"], found["floats"])
    return {name: round(float(np.mean(values)), 1) for name, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DEVELOPMENT, *UNSEEN])
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--draws", type=int, default=30)
    args = parser.parse_args()
    for name in args.only:
        train = open_collection(args.data, name, args.work.parent / "data", test_images=0).train
        report(collection=name, **compare(train, args))


if __name__ == "__main__":
    main()
