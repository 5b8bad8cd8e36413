"""`fit` on multi-band tiles, with all their bands and with red, green and blue alone.

python benchmarks/bands.py CLASS_FOLDERS

One `fit` learns from all the tiles. Each split then labels a few of every class and tests on the
others, which were among the unlabelled.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import report

import fewlabel
from fewlabel.classify.self_training import SelfTraining
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.evaluation.subsets import draw_shots
from fewlabel.features.store import FeatureStore
from fewlabel.models.bundle import load_bundle
from fewlabel.runtime.hardware import select_hardware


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
            store = FeatureStore(select_hardware(), quick=True)
            found = store.read(load_bundle(run.model), every.images)
            widths, scores = load_bundle(run.model).encoder.voting_widths, []
        for labels in draws:
            known = torch.tensor([name in labels for name in found.names])
            truth = np.array(every.of(found.names))
            given, others = found.features[known], found.features[~known]
            learner = SelfTraining(given, truth[known].tolist(), others, widths=widths)
            scores.append(np.mean(learner.fit().predict(others) == truth[~known]))
        report(bands=bands or "all", mean=np.mean(scores), std=np.std(scores), votes=run.votes)


if __name__ == "__main__":
    main()
