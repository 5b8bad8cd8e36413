"""What each part of `fit` adds, from the runs and cached features that accuracy.py left.

python benchmarks/parts.py DATA WORK [--only NAME ...]
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from collection import DEVELOPMENT, UNSEEN, open_collection
from indexes import index_of

from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.scan import scan


def accuracies(work: Path, train: Path) -> dict[str, list[float]]:
    index = index_of(work / "run-0", train)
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
    args = parser.parse_args()
    table = defaultdict(list)
    for name in args.only:
        train = open_collection(args.data, name, args.work.parent / "data", test_images=0).train
        for row, values in accuracies(args.work / name, train).items():
            table[row].append(100 * np.mean(values))
    print("| |", *(f"{name} |" for name in [*args.only, "mean"]))
    for row, values in table.items():
        print(f"| {row} |", *(f"{value:.1f} |" for value in [*values, np.mean(values)]))


if __name__ == "__main__":
    main()
