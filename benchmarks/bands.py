"""`fit` on multi-band tiles, with all their bands and with red, green and blue alone.

python benchmarks/bands.py CLASS_FOLDERS

One `fit` learns from all the tiles. Each split then labels a few of every class and tests on the
others, which were among the unlabelled.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import report
from indexes import index_of

import fewlabel
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.evaluation.subsets import draw_shots
from fewlabel.pipeline.label_step import fit_labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rgb", type=int, nargs=3, default=[4, 3, 2], help="Sentinel-2's")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--shots", type=int, default=3)
    parser.add_argument("--budget", default="2m")
    args = parser.parse_args()
    every = read_class_folders(args.folder)
    draws = [draw_shots(every, args.shots, seed=0, draw=n).labels for n in range(args.splits)]
    for bands in (None, args.rgb):
        with TemporaryDirectory() as work:
            options = {"bands": bands, "report": False}
            run = fewlabel.fit(
                args.folder, draws[0], Path(work, "0"), budget=args.budget, **options
            )
            index, scores = index_of(run.model, args.folder), []
        for labels in draws:
            others = index.read({n: each for n, each in every.images.items() if n not in labels})
            fitted = fit_labels(index, every.only(labels), weights=None, seed=0)
            answers = fitted.judged.classifier.predict(others.features)
            scores.append(np.mean(answers == np.array(every.of(others.names))))
        report(bands=bands or "all", mean=np.mean(scores), std=np.std(scores), votes=run.votes)


if __name__ == "__main__":
    main()
