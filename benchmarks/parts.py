"""What each part of `fit` adds, from the runs and cached features that accuracy.py left.

python benchmarks/parts.py DATA WORK [--only NAME ...] [--features-only]

It also writes each collection's features to WORK/features, for trust.py.
"""

import argparse
import csv
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from collection import DEVELOPMENT, UNSEEN, open_collection

import fewlabel
from fewlabel.classify.estimate import measure
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.images.scan import scan
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import load_bundle
from fewlabel.runtime.hardware import select_hardware

# The long tail's own test images hold too few of its rare classes to judge an interval by.
JUDGED_ON, JUDGING_IMAGES = {"long-tail": "eurosat"}, 1000


def variants(spec) -> dict[str, tuple[list[str], bool]]:
    """The parts of the features that each row uses, and whether it uses unlabelled images."""
    return {
        "DINOv2's output": (["output 0"], False),
        "DINOv2's output, self-trained": (["output 0"], True),
        "whitened layers": (["whitened"], False),
        "whitened layers, self-trained": (["whitened"], True),
        **{f"{head} head alone": ([head], True) for head in spec.heads},
        **{f"whitened and {head}": (["whitened", head], True) for head in spec.heads},
        "whitened and both heads": (["whitened", *spec.heads], True),
    }


def stored_features(train: Path, work: Path, out: Path, judges: list[Path]):
    """Write `out`. Returns the run's model, its training features, and each part's columns."""
    bundle, store, images = (
        load_bundle(work / "run-0"),
        FeatureStore(select_hardware(), quick=True),
        scan(train),
    )
    pool = store.read(bundle, store.stored(bundle, images))
    truth = [name.partition("/")[0] for name in pool.names]
    stored = np.load(work / "test.npz")
    spec, widths = bundle.spec.representation, bundle.encoder.voting_widths
    sizes = {"whitened": spec.whitened, **spec.heads}
    sizes |= {f"output {number}": width for number, width in enumerate(widths[1:])}
    columns = dict(zip(sizes, torch.arange(sum(widths)).split([*sizes.values()]), strict=True))
    start = pool.features[:, columns["output 0"]]
    if judges:
        embedded = fewlabel.embed(work / "run-0", judges)
        labels = [Path(path).parent.name for path in embedded.paths]
        stored = {"test": embedded.embeddings, "test_labels": labels}
    np.savez(
        out,
        train=pool.features,
        train_labels=truth,
        start_train=start,
        start_test=stored["test"][:, columns["output 0"]],
        widths=widths,
        **stored,
    )
    return bundle, pool, columns


def accuracies(work: Path, bundle, pool, columns) -> dict[str, list[float]]:
    truth, stored = [name.partition("/")[0] for name in pool.names], np.load(work / "test.npz")
    test, test_truth = torch.tensor(stored["test"]), stored["test_labels"].tolist()
    spec, widths = bundle.spec.representation, bundle.encoder.voting_widths
    start = pool.features[:, columns["output 0"]]
    place = {name: row for row, name in enumerate(pool.names)}
    draws = [
        [place[row["path"]] for row in csv.DictReader(path.read_text().splitlines())]
        for path in sorted(work.glob("labels-*.csv"))
    ]
    found = defaultdict(list)

    def score(name: str, draws, own, *, taught: bool = True, widths=None) -> None:
        features = pool.features[:, own]
        every = SelfTraining(features[:1], truth[:1], features[1:], widths=widths)
        for rows in draws:
            labels = [truth[row] for row in rows]
            learner = (
                every.relabelled(rows, labels) if taught else SelfTraining(features[rows], labels)
            )
            found[name].append(measure(learner.fit().predict(test[:, own]), test_truth).accuracy)

    for name, (parts, taught) in variants(spec).items():
        score(name, draws, torch.cat([columns[part] for part in parts]), taught=taught)
    score("with the outputs' votes: `fit`", draws, slice(None), widths=widths)
    for source, features in (("DINOv2", start), ("the run", pool.features)):
        chosen = [rows_to_label(features, [], len(draws[0]), seed=n) for n in range(len(draws))]
        score(f"as many labels, suggested by {source}", chosen, slice(None), widths=widths)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DEVELOPMENT, *UNSEEN])
    parser.add_argument("--features-only", action="store_true")
    args = parser.parse_args()
    (args.work / "features").mkdir(exist_ok=True)
    table = defaultdict(list)
    for name in args.only:
        opened = partial(open_collection, args.data, scratch=args.work.parent / "data")
        train, out = opened(name, test_images=0).train, args.work / "features" / f"{name}.npz"
        other = JUDGED_ON.get(name)
        judges = opened(other, test_images=JUDGING_IMAGES).test if other else []
        stored = stored_features(train, args.work / name, out, judges)
        found = {} if args.features_only else accuracies(args.work / name, *stored)
        for row, values in found.items():
            table[row].append(100 * np.mean(values))
    print("| |", *(f"{name} |" for name in [*args.only, "mean"]))
    for row, values in table.items():
        print(f"| {row} |", *(f"{value:.1f} |" for value in [*values, np.mean(values)]))


if __name__ == "__main__":
    main()
