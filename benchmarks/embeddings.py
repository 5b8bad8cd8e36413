"""`suggest` and `fit` on a million embeddings: time, memory, accuracy, and finding a rare class.

python benchmarks/embeddings.py EMBEDDINGS.npz WORK --rare CLASS [--counts 100000 1000000]

EMBEDDINGS.npz is what `fewlabel embed` writes for class folders. A quarter of it is kept for
testing. The rest is grown: each new row mixes four of one image's 20 nearest classmates.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from common import fewlabel, report
from torch import Tensor

from fewlabel import load
from fewlabel.classify.neighbours import nearest
from fewlabel.losses.numerics import unit

RARE_SHARE, NEIGHBOURS, MIXED, BLOCK = 1e-4, 20, 4, 20_000


def write_grown(file: Path, real: Tensor, labels: np.ndarray, truth: np.ndarray) -> None:
    """A row for each class name in `truth`."""
    grown = np.lib.format.open_memmap(file, "w+", np.float32, (len(truth), real.shape[1]))
    for name in np.unique(truth):
        own = real[labels == name]
        around = nearest(unit(own - own.mean(dim=0)), k=NEIGHBOURS)[1]
        centres = own[around].mean(dim=1)
        for rows in torch.from_numpy(np.flatnonzero(truth == name)).split(BLOCK):
            seeds = torch.randint(len(own), (len(rows), 1))
            others = own[around[seeds, torch.randint(NEIGHBOURS, (len(rows), MIXED))]]
            signs = torch.randn(len(rows), MIXED, 1).sign() / MIXED**0.5
            grown[rows.numpy()] = centres[seeds[:, 0]] + (signs * (others - centres[seeds])).sum(1)
    grown.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rare", required=True, help="the class of one row in 10,000")
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    torch.manual_seed(0)
    random, saved = np.random.default_rng(0), np.load(args.embeddings)
    real = torch.from_numpy(saved["embeddings"])
    labels = np.array([path.partition("/")[0] for path in saved["paths"]])
    is_test, is_rare = random.random(len(labels)) < 0.25, labels == args.rare
    for count in args.counts:
        (work := args.work / str(count)).mkdir(parents=True)
        truth = random.choice(labels[~is_rare], count)
        truth[random.choice(count, round(RARE_SHARE * count), replace=False)] = args.rare
        file, table, names = work / "embeddings.npy", work / "labels.csv", list[str]()
        write_grown(file, real[~is_test], labels[~is_test], truth)
        for flags in ([], ["--labels", table]):
            out = work / f"after-{len(names)}.csv"
            run = fewlabel("suggest", file, "-n", 25, "--out", out, *flags)
            names += run.result["paths"]
            table.write_text("path,label\n" + "".join(f"{n},{truth[int(n)]}\n" for n in names))
            report(
                rows=count,
                work="suggest",
                labels=len(names),
                rare_labels=[truth[int(name)] for name in names].count(args.rare),
                seconds=round(run.seconds, 1),
                peak_gigabytes=round(run.peak_gigabytes, 1),
            )
        run = fewlabel("fit", file, "--labels", table, "--out", work / "run")
        is_right = np.array(load(work / "run").predict(real[is_test]).labels) == labels[is_test]
        report(
            rows=count,
            work="fit",
            accuracy=round(is_right[~is_rare[is_test]].mean(), 3),
            rare_recall=round(is_right[is_rare[is_test]].mean(), 3),
            seconds=round(run.seconds, 1),
            peak_gigabytes=round(run.peak_gigabytes, 1),
        )
        file.unlink()


if __name__ == "__main__":
    main()
