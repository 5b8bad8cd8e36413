"""`fit` with 50 labels against `fit --steps 0`: time, memory and test accuracy.

python benchmarks/fit.py DATA WORK

DATA holds train/ and test/ with class folders; or only class folders, of which every third image
is then held out. WORK is a new folder for the runs.

The command runs once, on the first draw of labels. The other draws share its learnt encoder and
repeat the rest: the classifier, and the choice between that encoder and the frozen start.
"""

import argparse
import statistics
from pathlib import Path

import torch
from common import fewlabel, report

from fewlabel.bundle import load_bundle
from fewlabel.classify.estimate import class_separation, measure
from fewlabel.classify.probe import fit_probe
from fewlabel.data.labels import read_class_folders
from fewlabel.data.scan import first, spread
from fewlabel.data.tables import write_table
from fewlabel.evaluation.subsets import draw_shots
from fewlabel.hardware import select_hardware
from fewlabel.inference.embed import embed_images
from fewlabel.jobs.fit import learning_helped
from fewlabel.request import DEFAULT_START


def split(data: Path, work: Path) -> Path:
    if (data / "train").is_dir():
        return data
    images = [path for path in sorted(data.resolve().glob("*/*")) if path.is_file()]
    for number, path in enumerate(images):
        link = work / "data" / ("train" if number % 3 else "test") / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(path)
    return work / "data"


def score_draws(bundle, train, draws, test):
    """For each draw of labels, the classes' separation and the test accuracy."""
    hardware = select_hardware()
    known = embed_images(bundle, {n: train.images[n] for d in draws for n in d}, hardware, {})
    rows = dict(zip(known.names, known.features, strict=True))
    queries = embed_images(bundle, test.images, hardware, {})
    for names in draws:
        features, labels = torch.stack([rows[name] for name in names]), train.of(names)
        predicted = fit_probe(features, labels).predict(queries.features)
        yield (
            class_separation(features, labels),
            measure(predicted, test.of(queries.names)).accuracy,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--test-images", type=int, default=2000, help="for the shared draws")
    parser.add_argument("--skip-frozen-command", action="store_true")
    args = parser.parse_args()
    data = split(args.data, args.work)
    train, test = (read_class_folders(data / part) for part in ("train", "test"))
    shots = 50 // len(train.counts())
    draws = [list(draw_shots(train, shots, seed=0, draw=d).images) for d in range(args.draws)]
    labels = args.work / "labels.csv"
    write_table(labels, ("path", "label"), zip(draws[0], train.of(draws[0]), strict=True))

    def command(name, *options):
        inputs = [data / "train", "--labels", labels, "--test", data / "test"]
        run = fewlabel("fit", *inputs, "--out", args.work / name, "--budget", args.budget, *options)
        figures = {key: run.result[key] for key in ("kept", "steps", "start", "learnt")}
        report(run=name, seconds=round(run.seconds), gigabytes=run.peak_gigabytes, **figures)
        return run.result

    result = command("fit")
    if not args.skip_frozen_command:
        command("frozen", "--steps", 0)

    frozen = load_bundle(DEFAULT_START).at_size(result["start"]["image_size"])
    learnt = load_bundle(args.work / "fit" / ("" if result["kept"] == "learnt" else "learnt"))
    sample = test.only(first(spread(test.images, seed=0), args.test_images))
    scores = [score_draws(bundle, train, draws, sample) for bundle in (frozen, learnt)]
    columns = {"frozen": [], "learnt": [], "fit": [], "gain": []}
    for (start_separation, before), (separation, after) in zip(*scores, strict=True):
        kept = after if learning_helped(separation, start_separation) else before
        for column, value in zip(
            columns.values(), (before, after, kept, kept - before), strict=True
        ):
            column.append(value)
    for name, values in columns.items():
        mean, std = statistics.mean(values), statistics.stdev(values)
        report(draws=name, mean=mean, std=std, lowest=min(values), test_images=len(sample))


if __name__ == "__main__":
    main()
