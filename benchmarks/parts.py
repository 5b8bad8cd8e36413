"""What each part of `fit` adds, and what more labels add, on the runs that accuracy.py left.

python benchmarks/parts.py DATA WORK [--only NAME ...]
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from collection import DEVELOPMENT, UNSEEN, Collection, open_collection
from indexes import index_of

from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.scan import scan


def accuracies(work: Path, collection: Collection) -> dict[str, list[float]]:
    index = index_of(work / "run-0", collection.train)
    stored, images = np.load(work / "test.npz"), scan(collection.train)
    tests = torch.tensor(stored["test"]).split(index.model.encoder.voting_widths, dim=1)
    draws, all_parts = [collection.draw(number) for number in range(5)], range(len(tests))
    found = defaultdict(list)

    def score(title: str, draws, parts, *, taught: bool = True) -> None:
        for names in draws:
            every = index.spaces_starting_with(index.read({name: images[name] for name in names}))
            spaces = [every[n] if taught else Space.of(every[n].rows[: len(names)]) for n in parts]
            classifier = SelfTraining(spaces, [name.partition("/")[0] for name in names]).fit()
            answers = classifier.predict(torch.cat([tests[n] for n in parts], dim=1))
            found[title].append(np.mean(answers == stored["test_labels"]))

    score("DINOv2's output", draws, [1], taught=False)
    score("whitened layers", draws, [0], taught=False)
    score("all spaces", draws, all_parts, taught=False)
    score("self-trained", draws, all_parts)
    count, seeds = len(draws[0]), range(len(draws))
    chosen = [rows_to_label(index.features, [], count, seed=seed) for seed in seeds]
    suggested = [[index.names[row] for row in rows] for rows in chosen]
    score("suggested labels", suggested, all_parts)
    for shots, draw_count in ((20, 3), (100, 1)):
        more = [collection.draw(number, shots) for number in range(draw_count)]
        score(f"{shots} a class, not self-trained", more, all_parts, taught=False)
        score(f"{shots} a class", more, all_parts)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DEVELOPMENT, *UNSEEN])
    args = parser.parse_args()
    table = {}
    for name in args.only:
        collection = open_collection(args.data, name, args.work.parent / "data", test_images=0)
        found = accuracies(args.work / name, collection)
        table[name] = [100 * np.mean(values) for values in found.values()]
    table["mean"] = np.mean([*table.values()], axis=0)
    print("| |", *(f"{title} |" for title in found))
    for name, values in table.items():
        print(f"| {name} |", *(f"{value:.1f} |" for value in values))


if __name__ == "__main__":
    main()
