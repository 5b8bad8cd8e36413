"""What reading features in 8-bit integers costs `fit` in accuracy, on the same images and views.

python benchmarks/int8.py DATA WORK [--only NAME ...] [--images N] [--image-size PX]

Each precision learns from the same training images, and labels others of them in the precision
that `predict` has. No test image is read.
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from collection import DEVELOPMENT, SHOTS, UNSEEN, open_collection
from common import report
from fewlabel.features.views import ViewReader

from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.classify.alarm import with_alarm
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.images.scan import scan
from fewlabel.features.extract import prepared_encoder
from fewlabel.features.store import FeatureStore
from fewlabel.index.whitening import learn_whitening
from fewlabel.models.bundle import load_bundle
from fewlabel.options.learning import DEFAULT_START
from fewlabel.runtime.hardware import select_hardware


def compare(train: Path, work: Path, args) -> dict:
    start = load_bundle(DEFAULT_START).at_size(args.image_size)
    quick, every = FeatureStore(select_hardware(), quick=True), scan(train)
    names = random.Random(0).sample(sorted(every), min(len(every), args.images * 3 // 2))
    judged, taught = ({n: every[n] for n in part} for part in np.split(names, [len(names) // 3]))
    labels, truth = (np.array([n.partition("/")[0] for n in part]) for part in (taught, judged))
    test, found = quick.exact().read_pooled([start], judged).features, {}
    for name, store in {"floats": quick.exact(), "int8": quick}.items():
        pooled, hardware = store.read_pooled([start], taught).features, store.hardware_for(start)
        views, _ = ViewReader(
            prepared_encoder(start, hardware).pooled,
            pooled.shape[1:],
            start.preprocessing,
            ViewSpec(args.image_size, Augmentation()),
            args.image_size,
            hardware,
            seed=0,
        ).read(taught, work / f"{name}.safetensors", deadline=np.inf, save_every=np.inf)
        whitening = learn_whitening(pooled, [start.encoder.pooled_widths(args.image_size)], views)
        with torch.no_grad():
            own, new = whitening(pooled), whitening(test)
        learner = SelfTraining(own[:2], ["a", "b"], own[2:], widths=whitening.widths)
        found[name] = []
        for draw in range(args.draws):
            order = np.random.default_rng(draw).permutation(len(labels))
            rows = np.concatenate([order[labels[order] == c][:SHOTS] for c in np.unique(labels)])
            classifier = learner.relabelled(rows.tolist(), labels[rows].tolist()).fit()
            found[name].append(100 * np.mean(classifier.predict(new) == truth))
        rings = with_alarm(classifier, own).alarm.excess(new) > 0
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
        (args.work / name).mkdir(parents=True, exist_ok=True)
        report(collection=name, **compare(train, args.work / name, args))


if __name__ == "__main__":
    main()
