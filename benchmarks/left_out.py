"""How much of a class that was in neither the images nor the labels `anomaly_score` catches.

python benchmarks/left_out.py DATA WORK [--only NAME ...] [--images N] [--classes N]

The default encoders read a sample of each collection, and a view of each image. The whitening,
the classifier and the alarm are then fitted without the class that is left out. A quarter
of the other images are held out to count false alarms. Figures are percentages.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from collection import DEVELOPMENT, SHOTS, UNSEEN, open_collection

from fewlabel.data.images.bands import PICTURES
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.data.scan import first, in_sample_order, scan
from fewlabel.features.extract import Features
from fewlabel.features.store import FeatureStore
from fewlabel.index.backbones import load_backbones
from fewlabel.index.build import _NOTHING, _frozen, _frozen_index, _scratch_run, _whitened
from fewlabel.index.extract import Layers, extract_layers
from fewlabel.index.planning import make_plan
from fewlabel.pipeline.label_step import fit_labels
from fewlabel.recipes.settings import settings_for
from fewlabel.runtime.hardware import select_hardware

_SIZE, _FEWEST = 140, 8  # px; images of a class that is left out


def read_layers(train: Path, count: int, store: FeatureStore) -> Layers:
    images = first(in_sample_order(scan(train), 0), count)
    settings = _frozen(settings_for("none", train, stack=None, seed=0), 3600)
    backbones = load_backbones(settings, images, PICTURES)
    backbones.sizes[:] = [_SIZE]
    with _scratch_run(store) as run:
        plan = make_plan(backbones, images, settings, store, run.folder, _NOTHING)
    plan = plan.with_counts(len(images), len(images), pattern_images=0)
    return extract_layers(backbones.frozen, images, plan, store, seed=0)


def trials(train: Path, layers: Layers, classes: int, store: FeatureStore) -> Iterator[tuple]:
    """For each class that is left out, the index, its labels, and the known and new features."""
    every, pooled, views = (
        read_class_folders(train),
        layers.images.by_name(),
        layers.views.by_name(),
    )
    truth = every.of(pooled)
    common = sorted(name for name in set(truth) if truth.count(name) >= _FEWEST)
    for left_out in random.Random(0).sample(common, min(classes, len(common))):
        new = [name for name in pooled if every.labels[name] == left_out]
        known = [name for name in pooled if every.labels[name] != left_out]
        held, used = known[: len(known) // 4], known[len(known) // 4 :]
        parts = [Features(used, torch.stack([own[n] for n in used])) for own in (pooled, views)]
        model = _whitened(Layers(layers.ensemble, *parts, layers.plan))
        index = _frozen_index(model, parts[0], store)
        labels = every.only(used).interleaved().first(SHOTS * len({*every.of(used)}))
        whiten = index.model.encoder.representation
        yield index, labels, *(whiten(torch.stack([pooled[n] for n in own])) for own in (held, new))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DEVELOPMENT, *UNSEEN])
    parser.add_argument("--images", type=int, default=900)
    parser.add_argument("--classes", type=int, default=5, help="that are left out, in turn")
    args, rows = parser.parse_args(), []
    store = FeatureStore(select_hardware(), quick=True)
    print("| | caught | false alarms | caught at 5% false alarms |\n|---|---|---|---|")
    for name in args.only:
        train = open_collection(args.data, name, args.work, test_images=0).train
        found, layers = [], read_layers(train, args.images, store)
        for index, labels, *features in trials(train, layers, args.classes, store):
            fitted = fit_labels(index, labels, weights=None, seed=0, curve=False)
            known, new = (fitted.judged.classifier.anomaly_scores(own).numpy() for own in features)
            found.append(
                [(new > 0).mean(), (known > 0).mean(), (new > np.quantile(known, 0.95)).mean()]
            )
        rows.append(100 * np.mean(found, axis=0))
        print(f"| {name} |", *(f"{figure:.0f} |" for figure in rows[-1]), flush=True)
    print("| mean |", *(f"{figure:.1f} |" for figure in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
