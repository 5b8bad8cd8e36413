"""Suggesting and spreading labels on 200,000 embeddings: time, memory, and neighbours found.

python benchmarks/embeddings.py RUN IMAGES

The embeddings are blends of the run's stored features of IMAGES, each with one of its 50 nearest.
"""

import argparse
import resource
import time
from pathlib import Path

import torch
from common import report
from indexes import index_of

from fewlabel.classify.graph import find_neighbours
from fewlabel.classify.neighbours import nearest
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.space import Space
from fewlabel.classify.suggest import rows_to_label
from fewlabel.losses.numerics import unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=200_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    real = index_of(args.run, args.images).features
    rows = torch.randint(len(real), (args.count,))
    others = nearest(unit(real - real.mean(0)), k=50)[1][rows, torch.randint(50, rows.shape)]
    features = real[rows].lerp_(real[others], torch.rand(args.count, 1))
    labels = [str(number % 10) for number in range(50)]
    for name, work in {
        "suggest": lambda: rows_to_label(features, labels, 50, seed=0),
        "spread labels": lambda: SelfTraining([Space.of(features)], labels).fit(),
    }.items():
        began = time.monotonic()
        work()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        report(work=name, seconds=round(time.monotonic() - began, 1), peak_gigabytes=peak)
    vectors = unit(features - features.mean(0))
    found = find_neighbours(vectors)[1][:500]
    exact = nearest(vectors, vectors[:500], k=found.shape[1] + 1)[1][:, 1:]
    report(true_neighbours_found=float((exact[..., None] == found[:, None]).any(2).float().mean()))


if __name__ == "__main__":
    main()
