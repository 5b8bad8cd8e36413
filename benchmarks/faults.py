"""`fit` on collections whose classes differ in a small fault: what it catches, and where it points.

python benchmarks/faults.py COLLECTION WORK [--judge-on train|test] [OPTION OF FIT ...]

COLLECTION has class folders in `train` and `test`, one of them `good`, and `masks`. It may come
from marks.py. Each draw takes five labels a class, and the later ones reuse the first one's index.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
from collection import Collection
from common import fewlabel as command
from common import report
from PIL import Image
from sklearn.metrics import roc_auc_score

import fewlabel

NEAR = 14  # px


def peaks_on_faults(found: fewlabel.Predictions, collection: Path) -> float:
    """The share of the faulty images whose heat map peaks near the mask."""
    hits = []
    for path, x, y in zip(found.paths, found.x, found.y, strict=True):
        if Path(path).parent.name == "good":
            continue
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
    train, file = args.collection / "train", args.work / "labels.csv"
    args.work.mkdir(parents=True, exist_ok=True)
    found, seconds = defaultdict(list), []
    for draw in range(args.draws):
        labels, run = Collection(train, []).draw(draw), args.work / f"run-{draw}"
        with file.open("w", newline="") as opened:
            csv.writer(opened).writerows([("path", "label"), *labels.items()])
        finished = command("fit", train, "--labels", file, "--out", run, "--no-report", *options)
        judged = {*(args.collection / args.judge_on).glob("*/*")} - {train / n for n in labels}
        answers = fewlabel.predict(
            run, sorted(judged), probabilities=True, heatmaps=args.work / "heat", overwrite=True
        )
        is_faulty = np.array([Path(path).parent.name != "good" for path in answers.paths])
        is_flagged = np.array(answers.labels) != "good"
        seconds.append(round(finished.seconds))
        found["auroc"].append(roc_auc_score(is_faulty, -np.array(answers.probabilities["good"])))
        found["caught"].append(is_flagged[is_faulty].mean())
        found["false_alarms"].append(is_flagged[~is_faulty].mean())
        found["peak_on_fault"].append(peaks_on_faults(answers, args.collection))
    figures = {
        name: f"{100 * np.mean(own):.1f} ± {100 * np.std(own):.1f}" for name, own in found.items()
    }
    report(seconds=seconds, **figures)


if __name__ == "__main__":
    main()
