"""The time of the label step: a classifier, its calibration and its estimate, from an index.

python benchmarks/label_step.py RUN CLASS_FOLDERS

More classes than the folders have are made by giving each image to the nearest of so many others.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from common import report
from indexes import index_of

from fewlabel.data.labels.labelled import Labelled
from fewlabel.data.scan import scan
from fewlabel.pipeline.label_step import fit_labels

CASES = [(50, None), (500, None), (5000, None), (1000, 200), (1005, 201), (1500, 300)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    index, images = index_of(args.run, args.images), scan(args.images)
    whitened = index.spaces[0].rows
    for count, classes in CASES:
        truth = [name.partition("/")[0] for name in index.names]
        if classes:
            truth = [*map(str, (whitened @ whitened[:classes].T).argmax(dim=1).tolist())]
        seconds = []
        for draw in range(args.draws):
            firsts = range(classes or 0)
            others = random.Random(draw).sample(range(len(firsts), len(truth)), count - len(firsts))
            labels = {index.names[row]: truth[row] for row in [*firsts, *others]}
            labelled = Labelled({name: images[name] for name in labels}, labels)
            began = time.monotonic()
            fit_labels(index, labelled, weights=None, seed=0)
            seconds.append(round(time.monotonic() - began, 1))
        report(
            images=len(truth),
            labels=count,
            classes=len(set(truth)),
            seconds=statistics.median(seconds),
            range=[min(seconds), max(seconds)],
        )


if __name__ == "__main__":
    main()
