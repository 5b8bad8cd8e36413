"""The papers' findings when a public encoder adapts, each as a difference between paired runs.

python benchmarks/papers.py DATA WORK

It runs studies/papers.toml on three collections, and resumes if it was stopped. The runs are scored
on training images that they never saw, since these findings may choose our defaults.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
from collection import linked
from common import fewlabel
from scipy import stats

COLLECTIONS = ("eurosat", "blood", "plankton")
POOL, HELD_OUT = 1500, 500
NEGLIGIBLE = 1.0  # points of accuracy; a gain that is surely smaller counts as none

# The variants to add and to subtract. If the paper is right, the result is above zero.
FINDINGS = {
    "MSN learns": (["15% masked"], ["frozen"]),
    "a random mask beats none": (["15% masked"], ["no mask"]),
    "a focal mask alone is worst": (["no mask"], ["focal only"]),
    "both masks are best": (["both masks"], ["15% masked"]),
    "a small model wants little masking": (["15% masked"], ["70% masked"]),
    "ME-MAX is needed": (["sharpening and ME-MAX"], ["sharpening only"]),
    "sharpening is needed": (["sharpening and ME-MAX"], ["ME-MAX only"]),
    "NNCLR learns": (["neighbour"], ["frozen"]),
    "the neighbour beats the own view": (["neighbour"], ["own view"]),
    "a larger queue is better": (["neighbour"], ["queue 32"]),
    "the single nearest is best": (["neighbour"], ["one of the top 32"]),
    "the oracle is better": (["oracle"], ["neighbour"]),
    "with crops alone, the neighbour loses less": (
        ["neighbour, crops only", "own view"],
        ["own view, crops only", "neighbour"],
    ),
    "ours: Sinkhorn helps": (["15% masked"], ["sharpening and ME-MAX"]),
    "ours: fit's method beats MSN": (["as in fit"], ["15% masked"]),
    "ours: neighbours help fit's method": (["as in fit"], ["as in fit, own entry"]),
}


def split(data: Path, name: str, scratch: Path) -> Path:
    images = random.Random(0).sample(sorted((data / name).glob("train/*/*")), POOL + HELD_OUT)
    return linked({"train": images[:POOL], "held-out": images[POOL:]}, scratch / name)


def read_scores(table: Path) -> dict[str, np.ndarray]:
    """Each variant's accuracy with each seed, in points."""
    with table.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    seeds = [column for column in rows[0] if column.startswith("accuracy_seed_")]
    return {row["variant"]: np.array([100 * float(row[seed]) for seed in seeds]) for row in rows}


def interval(differences: np.ndarray) -> tuple[float, float]:
    """The mean of [collections, seeds], and the half width of its 95% interval over new seeds."""
    collections, seeds = differences.shape
    error = (differences.var(axis=1, ddof=1).mean() / differences.size) ** 0.5
    return differences.mean(), stats.t.ppf(0.975, collections * (seeds - 1)) * error


def verdict(mean: float, margin: float) -> str:
    if mean - margin > 0:
        return "agrees"
    if mean + margin < 0:
        return "disagrees: the reverse"
    return "disagrees: no gain" if mean + margin < NEGLIGIBLE else "cannot tell"


def print_table(tables: list[Path]) -> None:
    scores = [read_scores(table) for table in tables]
    print("| finding |", *(f"{name} |" for name in COLLECTIONS), "mean | verdict |")
    for finding, (added, subtracted) in FINDINGS.items():
        differences = np.array(
            [sum(own[v] for v in added) - sum(own[v] for v in subtracted) for own in scores]
        )
        mean, margin = interval(differences)
        cells = [
            *(f"{each:+.1f}" for each in differences.mean(axis=1)),
            f"{mean:+.1f} ± {margin:.1f}",
        ]
        print("|", " | ".join([finding, *cells, verdict(mean, margin)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    study = Path(__file__).parent / "studies" / "papers.toml"
    for name in COLLECTIONS:
        images = split(args.data, name, args.work / "data")
        folders = ("--train", images / "train", "--test", images / "held-out")
        fewlabel("ablate", study, *folders, "--out", args.work / name)
    print_table([args.work / name / "results.csv" for name in COLLECTIONS])


if __name__ == "__main__":
    main()
