"""`fit` on collections whose classes differ in a small fault: what it catches, and where it points.

python benchmarks/faults.py COLLECTION WORK [--judge-on train|test] [OPTION OF FIT ...]

COLLECTION has class folders in `train` and `test`, one of them `good`, and `masks`. It may come
from marks.py. One `fit` makes the index, and each draw takes five labels a class.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
from collection import Collection
from common import fewlabel as command
from common import report
from indexes import index_of
from PIL import Image
from sklearn.metrics import roc_auc_score

import fewlabel
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.pipeline.label_step import fit_labels

NEAR = 14  # px


def peaks_on_faults(run: Path, collection: Path, part: str, work: Path) -> float:
    """The share of the faulty images whose heat map peaks near the mask, for the first draw."""
    faulty = [path for path in (collection / part).glob("*/*") if path.parent.name != "good"]
    found, hits = fewlabel.predict(run, faulty, heatmaps=work / "heat", overwrite=True), []
    for path, x, y in zip(found.paths, found.x, found.y, strict=True):
        mask = Image.open(collection / "masks" / f"{Path(path).stem}.png").convert("L")
        rows, columns = np.nonzero(mask)
        hits.append(np.hypot(columns - x, rows - y).min(initial=np.inf) <= NEAR)
    return float(np.mean(hits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("collection", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--judge-on", choices=["train", "test"], default="test")
    parser.add_argument("--draws", type=int, default=5)
    args, options = parser.parse_known_args()
    train, run, file = args.collection / "train", args.work / "run", args.work / "labels.csv"
    draws = [Collection(train, []).draw(number) for number in range(args.draws)]
    args.work.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as opened:
        csv.writer(opened).writerows([("path", "label"), *draws[0].items()])
    seconds = command("fit", train, "--labels", file, "--out", run, *options).seconds
    index, every = index_of(run, train), read_class_folders(train)
    judged = read_class_folders(args.collection / args.judge_on)
    seen, found = index.store.exact().read(index.model, judged.images), defaultdict(list)
    for labels in draws:
        fitted = fit_labels(index, every.only(labels), weights=None, seed=0)
        classifier = fitted.judged.classifier
        rows = [
            n for n, name in enumerate(seen.names) if args.judge_on == "test" or name not in labels
        ]
        features, truth = seen.features[rows], np.array(judged.of(seen.names))[rows]
        is_faulty, answers = truth != "good", np.array(classifier.predict(features))
        good = classifier.logits(features).log_softmax(dim=1)[:, classifier.classes.index("good")]
        found["auroc"].append(roc_auc_score(is_faulty, -good))
        found["caught"].append(np.mean(answers[is_faulty] != "good"))
        found["false_alarms"].append(np.mean(answers[~is_faulty] != "good"))
        found["patterns_vote"].append(fitted.votes[-1])
    found["peak_on_fault"] = [peaks_on_faults(run, args.collection, args.judge_on, args.work)]
    figures = {
        name: f"{100 * np.mean(own):.1f} ± {100 * np.std(own):.1f}" for name, own in found.items()
    }
    report(seconds=round(seconds), **figures)


if __name__ == "__main__":
    main()
