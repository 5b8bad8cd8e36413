"""How often the intervals, error rates and doubts are right.

python benchmarks/trust.py RUN ... [--draws N] [--images N]

Each RUN is a finished `fit` whose images lie in class folders, which give the truth. Its index is
read again, mostly from the cache. Each draw gives the label step some of those images, and labels
a few of them. The truth is the model's accuracy on the collection's other images, weighted to the
classes' shares. Figures are percentages.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from fewlabel.classify import shares
from fewlabel.classify.selective import least_confidence
from fewlabel.classify.space import Space
from fewlabel.classify.suggest import rows_to_label
from fewlabel.data.columns import CONFIRMED_TOGETHER, RANDOM, SUGGESTED
from fewlabel.data.scan import first
from fewlabel.features.store import FeatureStore
from fewlabel.losses.numerics import unit
from fewlabel.models.bundle import load_bundle
from fewlabel.reporting.finding import find_run_images
from fewlabel.runtime.hardware import select_hardware
from fewlabel.storage.record import read_record
from fewlabel.tasks import SINGLE_LABEL

SHOTS, LABELS, GROUPS, GROUP_SIZE = 5, 50, 7, 24
AUDITED, SAMPLE, MOST_READ = 2000, 100, 2000
ERROR_RATES = (0.1, 0.2, 0.3)


def read_index(run: Path) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The rows of each space of the run's index, and each row's true class as a number."""
    record, bundle = read_record(run), load_bundle(run)
    count = min(record.reading.image_count, MOST_READ)
    images = first(find_run_images(record, None).training, count)
    found = FeatureStore(select_hardware(), quick=True).read(bundle, images)
    _, classes = np.unique([name.split("/")[0] for name in found.names], return_inverse=True)
    return [*found.features.split(bundle.encoder.voting_widths, dim=1)], torch.tensor(classes)


class Draw:
    """A random part of a collection to learn from, and the rest to find the truth on.

    Cut, the classes keep all, a tenth and a hundredth of their images in turn; at least 5.
    """

    def __init__(self, parts, classes, *, most: int, cut: bool, seed: int) -> None:
        order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
        rows = order[: min(most, 2 * len(order) // 3)]
        if cut:
            largest_first = classes.bincount().argsort(descending=True, stable=True)
            own = [order[classes[order] == number] for number in largest_first]
            own = [each[: min(most // 3, 2 * len(each) // 3)] for each in own]
            kept = [each[: max(SHOTS, len(each) // 10 ** (n % 3))] for n, each in enumerate(own)]
            rows = order[torch.isin(order, torch.cat(kept))]
        # The rows are in a random order, but cutting leaves those of the rare classes at the front.
        self.shuffled = (order[order < len(rows)] if cut else torch.arange(len(rows))).tolist()
        others, self.count = order[~torch.isin(order, rows)], int(classes.max()) + 1
        self.spaces, self.seed = [Space.of(part[rows]) for part in parts], seed
        self.features, self.classes = torch.cat(parts, dim=1)[rows], classes[rows]
        self.others, self.truth = torch.cat(parts, dim=1)[others], classes[others]
        weights = self.classes.bincount(minlength=self.count)[self.truth].double()
        weights /= self.truth.bincount()[self.truth]
        self.weights = weights / weights.sum()

    def learner(self, rows, classes=None):
        labels = [f"{n:04}" for n in (self.classes[rows] if classes is None else classes).tolist()]
        return SINGLE_LABEL.learner([space.starting_with(rows) for space in self.spaces], labels)

    def fit(self, chosen: dict[int, str], classes=None):
        learner, ways = self.learner([*chosen], classes), [*chosen.values()]
        return SINGLE_LABEL.fit_and_estimate(learner, None, ways, seed=self.seed, curve=False)

    def probabilities(self, classifier) -> torch.Tensor:
        """For the other images, over all of the collection's classes."""
        found = torch.zeros(len(self.others), self.count)
        found[:, [*map(int, classifier.classes)]] = classifier.probabilities(self.others)
        return found

    def suggest(self, chosen: dict[int, str], count: int) -> dict[int, str]:
        """`chosen`, and the images that `suggest` would add to them."""
        order = [*chosen, *(row for row in range(len(self.classes)) if row not in chosen)]
        labels = [*map(str, self.classes[[*chosen]].tolist())]
        rows = rows_to_label(self.features[order], labels, count, seed=self.seed)
        return chosen | {order[row]: SUGGESTED for row in rows}


def five_a_class(draw: Draw) -> dict[int, str]:
    rows = [(draw.classes == each).nonzero()[:SHOTS, 0] for each in draw.classes.unique()]
    return dict.fromkeys(torch.cat(rows).tolist(), "")


def at_random(draw: Draw) -> dict[int, str]:
    return dict.fromkeys(draw.shuffled[:LABELS], RANDOM)


def suggested(draw: Draw, chosen: dict[int, str] | None = None) -> dict[int, str]:
    """In two rounds, so that the second seeks what the first left unsure."""
    return draw.suggest(draw.suggest(chosen or {}, LABELS // 2), LABELS // 2)


def in_groups(draw: Draw) -> dict[int, str]:
    """Suggested images, each with those of its nearest that share its class; then single ones."""
    vectors, chosen = unit(draw.features), {}
    for row in draw.suggest({}, GROUPS):
        nearest = (vectors @ vectors[row]).argsort(descending=True).tolist()
        shown = [each for each in nearest if each not in chosen]
        shown = shown[: min(GROUP_SIZE, len(vectors) // 20)]
        chosen |= {n: CONFIRMED_TOGETHER for n in shown if draw.classes[n] == draw.classes[row]}
    return suggested(draw, chosen)


def by_guesses(draw: Draw) -> dict[int, str]:
    """Single images, some of them random; then the surest two fifths of each class's guesses."""
    chosen = draw.suggest({}, LABELS // 2)
    random = dict.fromkeys(draw.shuffled[: min(LABELS // 2, len(draw.classes) // 5)], RANDOM)
    confidence, guesses = draw.learner([*chosen]).fit().probabilities(draw.features).max(dim=1)
    surest = confidence.argsort(descending=True)
    for guess in guesses.unique():
        free = [row for row in surest[guesses[surest] == guess].tolist() if row not in chosen]
        chosen |= dict.fromkeys(free[: 2 * len(free) // 5], CONFIRMED_TOGETHER)
    return chosen | random


WAYS = {
    "5 a class": five_a_class,
    "50 random": at_random,
    "50 suggested": suggested,
    "groups": in_groups,
    "guesses": by_guesses,
}


class Tables:
    """Each cell is the mean of what was added to it. A column may join several with `;`."""

    def __init__(self) -> None:
        self._cells = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        self.row = ""  # that is added to

    def add(self, title: str, column: str, *values: float) -> None:
        self._cells[title][self.row][column].append(values)

    def add_interval(self, title: str, column: str, interval, truth: float) -> None:
        holds = interval.low - 1e-6 <= truth <= interval.high + 1e-6
        self.add(f"{title}: holds; width", column, holds, interval.high - interval.low)

    def print(self) -> None:
        for title, rows in self._cells.items():
            columns = list(dict.fromkeys(column for own in rows.values() for column in own))
            means = {r: {c: np.mean(v, axis=0) for c, v in own.items()} for r, own in rows.items()}
            means["mean"] = {
                c: np.mean([own[c] for own in means.values() if c in own], axis=0) for c in columns
            }
            print(f"\n{title}\n\n| |", *(f"{column} |" for column in columns))
            print("|---" * (1 + len(columns)) + "|")
            for row, own in means.items():
                cells = ("; ".join(f"{100 * v:.0f}" for v in own.get(c, ())) for c in columns)
                print(f"| {row} |", *(f"{cell} |" for cell in cells))


def check_estimates(draw: Draw, tables: Tables) -> None:
    for way, choose in WAYS.items():
        chosen = choose(draw)
        if len(draw.classes[[*chosen]].unique()) < 2 or not (fitted := draw.fit(chosen)).estimate:
            continue
        probabilities = draw.probabilities(fitted.classifier)
        check_intervals(draw, fitted, probabilities, way, tables)
        check_error_rates(draw, fitted, probabilities, way, tables)
        tables.add("Right labels that are called doubtful", way, len(fitted.doubts) / len(chosen))
        if choose is five_a_class:
            check_audits(draw, probabilities, fitted.classifier, tables)


def check_intervals(draw: Draw, fitted, probabilities, way: str, tables: Tables) -> None:
    """The balanced truth is over the classes that have labels, as the estimate is."""
    right = (probabilities.argmax(dim=1) == draw.truth).double()
    recall = {f"{n:04}": float(right[draw.truth == n].mean()) for n in draw.truth.unique()}
    accuracy = float(right @ draw.weights)
    balanced = np.mean([recall[name] for name in fitted.counts if name in recall])
    tables.add("Accuracy; its estimate", way, accuracy, fitted.estimate.accuracy)
    tables.add_interval("estimate", way, fitted.estimate, accuracy)
    tables.add_interval("balanced_estimate", way, fitted.balanced_estimate, balanced)
    for name in fitted.recall.keys() & recall.keys():
        tables.add_interval("Recalls", way, fitted.recall[name], recall[name])


def check_error_rates(draw: Draw, fitted, probabilities, way: str, tables: Tables) -> None:
    confidence, guesses = probabilities.max(dim=1)
    for rate in ERROR_RATES:
        least = least_confidence(fitted.classifier.held_out, rate)
        weights = draw.weights * (least is not None and confidence >= least)
        kept = float(weights @ (guesses != draw.truth).double()) <= rate * float(weights.sum())
        title = f"--max-error {ERROR_RATES}: refused; rate broken; images answered"
        tables.add(title, way, least is None, not kept, float(weights.sum()))


def check_audits(draw: Draw, probabilities, classifier, tables: Tables) -> None:
    """On a batch that is drawn from the other images, with the collection's shares."""
    generator = torch.Generator().manual_seed(draw.seed)
    batch = torch.multinomial(draw.weights, AUDITED, replacement=True, generator=generator)
    probabilities, truth = probabilities[batch], draw.truth[batch]
    true_shares = (truth.bincount(minlength=draw.count) / AUDITED).tolist()
    accuracy = float((probabilities.argmax(dim=1) == truth).double().mean())
    known = [*map(int, classifier.classes)]
    alone = shares.from_predictions(probabilities[:, known], classifier.held_out)
    for number, share in zip(known, alone, strict=True):
        tables.add_interval("audit", "shares, no sample", share, true_shares[number])
    for how, rows in [
        ("random", list(range(SAMPLE))),
        ("--audit", shares.rows_to_audit(probabilities, SAMPLE, seed=draw.seed)),
    ]:
        sampled = torch.isin(torch.arange(AUDITED), torch.tensor(rows))
        found, measured = shares.from_sample(probabilities, truth.where(sampled, -1), sampled)
        tables.add_interval("audit", f"accuracy, {how}", measured, accuracy)
        for share, true_share in zip(found, true_shares, strict=True):
            tables.add_interval("audit", f"shares, {how}", share, true_share)


def check_doubts(draw: Draw, tables: Tables) -> None:
    """Every tenth label is changed to another class."""
    chosen, generator = five_a_class(draw), torch.Generator().manual_seed(draw.seed)
    present, given = draw.classes[[*chosen]].unique(return_inverse=True)
    planted = torch.randperm(len(given), generator=generator)[: max(1, len(given) // 10)]
    given[planted] += torch.randint(1, len(present), planted.shape, generator=generator)
    listed = [row for row, *_ in draw.fit(chosen, present[given % len(present)]).doubts]
    tables.add("Faults that are found", "wrong labels", np.isin(planted, listed).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", type=Path, nargs="+", help="each named by its parent folder")
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--images", type=int, default=450, help="to learn from, at most")
    args, tables = parser.parse_args(), Tables()
    warnings.simplefilter("ignore")  # scikit-learn finds few labels for so many classes odd
    for run in args.runs:
        parts, classes = read_index(run)
        for seed in range(args.draws):
            for cut in (True, False):
                tables.row = run.resolve().parent.name + (", cut" if cut else "")
                draw = Draw(parts, classes, most=args.images, cut=cut, seed=seed)
                check_estimates(draw, tables)
            check_doubts(draw, tables)
        print(f"Finished {run}, with {len(classes):,} images.", file=sys.stderr)
    tables.print()


if __name__ == "__main__":
    main()
