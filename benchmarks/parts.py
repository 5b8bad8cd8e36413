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
from indexes import index_of

import fewlabel
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.scan import scan
from fewlabel.index.index import Index

# The long tail's own test images hold too few of its rare classes to judge an interval by.
JUDGED_ON, JUDGING_IMAGES = {"long-tail": "eurosat"}, 1000


def stored_features(train: Path, work: Path, out: Path, judges: list[Path]) -> Index:
    """The run's index. Its features are also written to `out`."""
    index = index_of(work / "run-0", train)
    stored, widths = np.load(work / "test.npz"), index.model.encoder.voting_widths
    if judges:
        embedded = fewlabel.embed(work / "run-0", judges)
        labels = [Path(path).parent.name for path in embedded.paths]
        stored = {"test": embedded.embeddings, "test_labels": labels}
    np.savez(
        out,
        train=index.features,
        train_labels=[name.partition("/")[0] for name in index.names],
        start_train=index.spaces[1].rows,
        start_test=stored["test"][:, widths[0] : widths[0] + widths[1]],
        widths=widths,
        **stored,
    )
    return index


def accuracies(work: Path, train: Path, index: Index) -> dict[str, list[float]]:
    stored, images = np.load(work / "test.npz"), scan(train)
    tests = torch.tensor(stored["test"]).split(index.model.encoder.voting_widths, dim=1)
    draws = [
        [row["path"] for row in csv.DictReader(path.read_text().splitlines())]
        for path in sorted(work.glob("labels-*.csv"))
    ]
    found = defaultdict(list)

    def score(title: str, draws, parts, *, taught: bool = True) -> None:
        for names in draws:
            every = index.spaces_starting_with(index.read({name: images[name] for name in names}))
            spaces = [every[n] if taught else Space.of(every[n].rows[: len(names)]) for n in parts]
            classifier = SelfTraining(spaces, [name.partition("/")[0] for name in names]).fit()
            answers = classifier.predict(torch.cat([tests[n] for n in parts], dim=1))
            found[title].append(np.mean(answers == stored["test_labels"]))

    for title, part in (("DINOv2's output", 1), ("whitened layers", 0)):
        score(title, draws, [part], taught=False)
        score(f"{title}, self-trained", draws, [part])
    score("with the outputs' votes: `fit`", draws, range(len(tests)))
    count, seeds = len(draws[0]), range(len(draws))
    chosen = [rows_to_label(index.features, [], count, seed=seed) for seed in seeds]
    suggested = [[index.names[row] for row in rows] for rows in chosen]
    score("as many labels, suggested", suggested, range(len(tests)))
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
        index = stored_features(train, args.work / name, out, judges)
        found = {} if args.features_only else accuracies(args.work / name, train, index)
        for row, values in found.items():
            table[row].append(100 * np.mean(values))
    print("| |", *(f"{name} |" for name in [*args.only, "mean"]))
    for row, values in table.items():
        print(f"| {row} |", *(f"{value:.1f} |" for value in [*values, np.mean(values)]))


if __name__ == "__main__":
    main()
