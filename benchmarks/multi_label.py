"""`fit --multi-label` on aerial scenes, against logistic regression on the frozen class token.

python benchmarks/multi_label.py DATA WORK [--draws N] [--reuse RUN | OPTION OF FIT ...]

DATA has images/ and labels.csv, with the columns path, labels and split. Each draw takes 100 of the
training images at random, and labels its first 50 or all of them. The whole command runs once, and
the other fits share what it learnt from the images, through `--init RUN --steps 0`. With
--reuse they share that run's, which must not have seen the test images.

The baseline is one logistic regression for each class. It is given every advantage: the table has
its best penalty on the test images, at the model's size and at its own 224 px.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
from common import fewlabel as command
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

import fewlabel

COUNTS, INVERSE_PENALTIES = (50, 100), (1, 10, 100, 1000)
START = "facebook/dinov2-small"

Labels = dict[str, str]  # by the image's name


def read_split(data: Path, split: str) -> Labels:
    with (data / "labels.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    return {Path(row["path"]).name: row["labels"] for row in rows}


def written(labels: Labels, path: Path) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *labels.items()])
    return path


def class_tokens(images: Path, names: list[str], size: int, work: Path) -> dict[str, np.ndarray]:
    if not (file := work / f"tokens-{size}-{len(names)}.npz").exists():
        fewlabel.embed(START, [images / name for name in names], file, image_size=size)
    stored = np.load(file)
    return dict(
        zip((Path(path).name for path in stored["paths"]), stored["embeddings"], strict=True)
    )


def one_against_rest(tokens: dict, known: Labels, test: Labels, inverse_penalty: float) -> float:
    """Its mean average precision. As for `fit`, a class with no label scores as by chance."""
    centre = np.mean([tokens[name] for name in known], axis=0)
    inputs, others = (normalize([tokens[name] - centre for name in own]) for own in (known, test))
    precisions = []
    for name in sorted({name for label in test.values() for name in label.split(";")}):
        has, truth = ([name in label.split(";") for label in own.values()] for own in (known, test))
        scores = np.zeros(len(test))
        if 0 < sum(has) < len(has):
            solver = LogisticRegression(C=inverse_penalty, max_iter=1000)
            scores = solver.fit(inputs, has).decision_function(others)
        precisions.append(average_precision_score(truth, scores))
    return float(np.mean(precisions))


def show(title: str, by_count: list[list[float]]) -> None:
    cells = (f"{100 * np.mean(each):.1f} ± {100 * np.std(each):.1f}" for each in by_count)
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--reuse", type=Path)
    args, options = parser.parse_known_args()
    images, work = args.data / "images", args.work
    work.mkdir(parents=True, exist_ok=True)
    train, test = read_split(args.data, "train"), read_split(args.data, "test")
    orders = [random.Random(n).sample(sorted(train), max(COUNTS)) for n in range(args.draws)]
    draws = [[{n: train[n] for n in order[:count]} for order in orders] for count in COUNTS]
    test_file, whole = written(test, work / "test.csv"), args.reuse or work / "whole"
    if not args.reuse:
        first = written(draws[0][0], work / "first.csv")
        words = "--multi-label", "--labels", first, "--test", test_file, "--out", whole
        print(f"The whole command took {command('fit', images, *words, *options).seconds:.0f} s.")

    def refit(labels: Labels, name: str) -> fewlabel.FitResult:
        file = written(labels, work / f"{name}.csv")
        reuse = {"init": whole, "steps": 0, "report": False}
        result = fewlabel.fit(images, file, work / name, multi_label=True, test=test_file, **reuse)
        assert result.test.count == len(test)
        return result

    fits = [[refit(each, f"{len(each)}-{n}") for n, each in enumerate(own)] for own in draws]
    print(f"| labelled images | {' | '.join(map(str, COUNTS))} |")
    figures = {
        "mean average precision: `fit`": lambda r: (
            r.multi_label.test.mean_average_precision.accuracy
        ),
        "F1": lambda r: r.test.accuracy,
        "its estimate": lambda r: r.estimate.accuracy,
        "intervals that hold it": lambda r: r.estimate.low <= r.test.accuracy <= r.estimate.high,
        "F1 with classes equal": lambda r: r.test.balanced_accuracy,
    }
    for title, figure in figures.items():
        show(title, [[*map(figure, own)] for own in fits])
    names = sorted({*test, *(name for order in orders for name in order)})
    for size in sorted({fewlabel.load(whole).image_size, 224}):
        tokens, best = class_tokens(images, names, size, work), []
        for own in draws:
            tried = [[one_against_rest(tokens, d, test, c) for d in own] for c in INVERSE_PENALTIES]
            best.append(max(tried, key=np.mean))
        show(f"mean average precision: logistic regression at {size} px", best)


if __name__ == "__main__":
    main()
