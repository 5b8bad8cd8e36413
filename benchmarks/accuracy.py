"""`fit` with five labels a class on ten collections: its accuracy, time and memory.

python benchmarks/accuracy.py DATA WORK [--only NAME ...] [--beside OTHER_WORK] [OPTION OF FIT ...]

DATA has a folder for each collection in collection.py. WORK keeps the runs and the results, so a
second call only prints them. To measure a release, put its `src` on PYTHONPATH.

The whole command runs once, on the first draw of labels. The other draws share what it learnt from
the images, through `fit --init RUN --steps 0`.
"""

import argparse
import csv
import json
import statistics
import time
from pathlib import Path

import numpy as np
from collection import DEVELOPMENT, UNSEEN, Collection, open_collection
from common import fewlabel as command
from safetensors import safe_open
from sklearn.metrics import accuracy_score, recall_score

import fewlabel


def measure(collection: Collection, work: Path, draws: int, options: list[str]) -> dict:
    work.mkdir(parents=True, exist_ok=True)
    files = [work / f"labels-{number}.csv" for number in range(draws)]
    for number, path in enumerate(files):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *collection.draw(number).items()])
    runs, refits = [work / f"run-{number}" for number in range(draws)], []
    first = command("fit", collection.train, "--labels", files[0], "--out", runs[0], *options)
    for path, run in zip(files[1:], runs[1:], strict=True):
        began = time.monotonic()
        fewlabel.fit(collection.train, path, run, init=runs[0], steps=0, report=False)
        refits.append(time.monotonic() - began)
    embedded = fewlabel.embed(runs[0], collection.test)
    truth = [Path(path).parent.name for path in embedded.paths]
    np.savez(work / "test.npz", test=embedded.embeddings, test_labels=truth)
    answers = [classify(run, embedded.embeddings) for run in runs]
    return {
        "accuracy": [accuracy_score(truth, each) for each in answers],
        "balanced": [
            recall_score(truth, each, labels=sorted(set(truth)), average="macro")
            for each in answers
        ],
        "seconds": first.seconds,
        "gigabytes": first.peak_gigabytes,
        "refit_seconds": refits,
        "test_images": len(truth),
    }


def classify(run: Path, embeddings: np.ndarray) -> np.ndarray:
    """What `predict` answers, without embedding the test images again for each draw."""
    with safe_open(run / "model.safetensors", "np") as file:
        mean, weight = (file.get_tensor(f"classifier.{name}") for name in ("mean", "weight"))
    classes = np.array(json.loads((run / "model.json").read_text())["classes"])
    return classes[((embeddings - mean) @ weight.T).argmax(axis=1)]


def print_table(works: list[Path], names: list[str]) -> None:
    found = [[json.loads((w / n / "result.json").read_text()) for w in works] for n in names]
    keys = ("accuracy", "balanced")
    print("| |", *(f"{key}, {work.name} |" for key in keys for work in works), "s; GB; refit s |")
    for name, results in zip(names, found, strict=True):
        shares = [100 * np.array(result[key]) for key in keys for result in results]
        own = results[0]
        refit = statistics.median(own["refit_seconds"] or [np.nan])
        costs = f"{own['seconds']:.0f}; {own['gigabytes']:.1f}; {refit:.0f} |"
        print(f"| {name} |", *(f"{each.mean():.1f} ± {each.std():.1f} |" for each in shares), costs)
    means = [np.mean([row[at][key] for row in found]) for key in keys for at in range(len(works))]
    print("| mean |", *(f"{100 * mean:.1f} |" for mean in means), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DEVELOPMENT, *UNSEEN])
    parser.add_argument("--beside", type=Path, help="the WORK of another version")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--test-images", type=int, default=400)
    args, options = parser.parse_known_args()
    for name in args.only:
        if not (file := args.work / name / "result.json").exists():
            collection = open_collection(
                args.data, name, args.work.parent / "data", test_images=args.test_images
            )
            fit_options = ["--budget", args.budget, *options]
            file.write_text(json.dumps(measure(collection, file.parent, args.draws, fit_options)))
    print_table([args.work, *([args.beside] if args.beside else [])], args.only)


if __name__ == "__main__":
    main()
