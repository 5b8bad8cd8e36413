"""How often the intervals, error rates, alarm and doubts are right, from stored features.

python benchmarks/trust.py FOLDER [--draws N] [--only NAME ...] [--parts PART ...]

FOLDER has a NAME.npz for each collection, as parts.py writes: the model's features `train` and
`test`, their `train_labels` and `test_labels`, and the frozen start's `start_train` and
`start_test`. Test images give only the truth, weighted to the classes' shares of the collection.
Needs cleanlab. Figures are percentages.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from fewlabel.classify import shares
from fewlabel.classify.alarm import with_alarm
from fewlabel.classify.calibration import inverse_temperature
from fewlabel.classify.estimate import HeldOut
from fewlabel.classify.final import fit_and_estimate
from fewlabel.classify.folds import folds
from fewlabel.classify.probe import PENALTY
from fewlabel.classify.selective import least_confidence
from fewlabel.classify.self_training import SelfTraining
from fewlabel.classify.suggest import rows_to_label
from fewlabel.losses.numerics import unit

SHOTS, LABELS, AUDITED, SAMPLE = 5, 50, 2000, 100
ERROR_RATES = (0.1, 0.2, 0.3)
WAYS = {"5 a class": "", "50 random": "random", "50 suggested": "suggested"}


class Collection:
    """Cut, the classes keep all, a tenth and a hundredth of their images in turn; at least 5."""

    def __init__(self, path: Path, *, most: int, cut: bool = False) -> None:
        stored = np.load(path)
        names, classes = np.unique(stored["train_labels"], return_inverse=True)
        rows = np.random.default_rng(0).permutation(len(classes))
        if cut:
            largest_first = np.argsort(-np.bincount(classes), kind="stable")
            own = [rows[classes[rows] == number][: most // 3] for number in largest_first]
            kept = [r[: max(SHOTS, len(r) // 10 ** (n % 3))] for n, r in enumerate(own)]
            rows = rows[np.isin(rows, np.concatenate(kept))]
        rows, tested = rows if cut else rows[:most], np.isin(stored["test_labels"], names)
        self.name, self.count = path.stem + (", cut" if cut else ""), len(names)
        self.train, self.start = (torch.tensor(stored[k][rows]) for k in ("train", "start_train"))
        self.test, self.start_test = (
            torch.tensor(stored[k][tested]) for k in ("test", "start_test")
        )
        self.classes = torch.tensor(classes[rows])
        self.truth = torch.tensor(np.searchsorted(names, stored["test_labels"][tested]))
        weights = self.classes.bincount(minlength=self.count)[self.truth].double()
        weights /= self.truth.bincount()[self.truth]
        self.weights = weights / weights.sum()
        self.widths = stored["widths"].tolist() if "widths" in stored else None
        self.learner = unlabelled(self.train, self.widths)

    def draw(self, way: str, seed: int) -> torch.Tensor:
        """Rows to label. Suggestions are the frozen start's, among a random half of the images."""
        order = torch.randperm(len(self.classes), generator=torch.Generator().manual_seed(seed))
        if way == "random":
            return order[:LABELS]
        if way == "suggested":
            half = order[: max(len(order) // 2, 2 * LABELS)]
            return half[rows_to_label(self.start[half], [], LABELS, seed=seed)]
        return order[some_of_each(self.classes[order])]

    def probabilities(self, classifier) -> torch.Tensor:
        """For the test images, over all of the collection's classes."""
        found = torch.zeros(len(self.test), self.count)
        found[:, [*map(int, classifier.classes)]] = classifier.probabilities(self.test)
        return found


def unlabelled(features, widths=None) -> SelfTraining:
    """A learner whose two labels are only there to be replaced."""
    return SelfTraining(features[:2], ["a", "b"], features[2:], widths=widths)


def labelled(learner: SelfTraining, rows, classes) -> SelfTraining:
    return learner.relabelled(rows.tolist(), [f"{number:04}" for number in classes.tolist()])


def some_of_each(classes):
    return torch.cat([(classes == each).nonzero()[:SHOTS, 0] for each in classes.unique()])


def holds(interval, truth: float) -> bool:
    return interval.low - 1e-6 <= truth <= interval.high + 1e-6


class Tables:
    """Each cell is the mean of what was added to it. A column may join several with `;`."""

    def __init__(self) -> None:
        self._cells = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))

    def add(self, title: str, row: str, column: str, *values: float) -> None:
        self._cells[title][row][column].append(values)

    def print(self) -> None:
        for title, rows in self._cells.items():
            columns = list(dict.fromkeys(column for own in rows.values() for column in own))
            means = {r: {c: np.mean(v, axis=0) for c, v in own.items()} for r, own in rows.items()}
            means["mean"] = {
                c: np.mean([own[c] for own in means.values() if c in own], axis=0) for c in columns
            }
            digits = 1 if title.startswith("Accuracy") else 0
            print(f"\n{title}\n\n| |", *(f"{column} |" for column in columns))
            print("|---" * (1 + len(columns)) + "|")
            for row, own in means.items():
                cells = (
                    "; ".join(f"{100 * v:.{digits}f}" for v in own.get(c, ())) for c in columns
                )
                print(f"| {row} |", *(f"{cell} |" for cell in cells))


def estimates(data: Collection, draws: int, tables: Tables) -> None:
    squares = defaultdict(list)
    for title, way in WAYS.items():
        for seed in range(draws):
            rows = data.draw(way, seed)
            if len(data.classes[rows].unique()) < 2:
                continue
            learner = labelled(data.learner, rows, data.classes[rows])
            fitted = fit_and_estimate(
                learner, None, [way] * len(rows), seed=seed, curve=False, alarm=False
            )
            if fitted.estimate:
                probabilities = data.probabilities(fitted.classifier)
                check_intervals(data, fitted, probabilities, title, tables)
                check_error_rates(data, fitted, probabilities, title, tables)
                if not way:
                    check_audits(data, fitted, probabilities, seed, tables, squares)
    for how in ("random", "--audit"):
        ratio = (np.mean(squares[how]) / np.mean(squares["counted"])) ** 0.5
        tables.add("Shares: root mean square error, beside counting's 100", data.name, how, ratio)


def check_intervals(data: Collection, fitted, probabilities, way: str, tables: Tables) -> None:
    """The balanced truth is over the classes that have labels, as the estimate is."""
    right = (probabilities.argmax(dim=1) == data.truth).double()
    recall = {f"{n:04}": float(right[data.truth == n].mean()) for n in data.truth.unique()}
    accuracy = float(right @ data.weights)
    balanced = np.mean([recall[name] for name in fitted.counts if name in recall])
    tables.add("Accuracy; balanced", data.name, way, accuracy, np.mean([*recall.values()]))
    for title, interval, truth in [
        ("estimate", fitted.estimate, accuracy),
        ("balanced_estimate", fitted.balanced_estimate, balanced),
        *(("Recalls", fitted.recall[n], recall[n]) for n in fitted.recall if n in recall),
    ]:
        cell = holds(interval, truth), interval.high - interval.low
        tables.add(f"{title}: holds; width", data.name, way, *cell)


def check_error_rates(data: Collection, fitted, probabilities, way: str, tables: Tables) -> None:
    confidence, guesses = probabilities.max(dim=1)
    for rate in ERROR_RATES:
        least = least_confidence(fitted.classifier.held_out, rate)
        weights = data.weights * (least is not None and confidence >= least)
        kept = float(weights @ (guesses != data.truth).double()) <= rate * float(weights.sum())
        title = f"--max-error {ERROR_RATES}: refused; rate broken; images answered"
        tables.add(title, data.name, way, least is None, not kept, float(weights.sum()))


def check_audits(data: Collection, fitted, probabilities, seed, tables: Tables, squares) -> None:
    """On a batch that is drawn from the test images, with the collection's shares."""
    generator = torch.Generator().manual_seed(seed)
    batch = torch.multinomial(data.weights, AUDITED, replacement=True, generator=generator)
    probabilities, truth = probabilities[batch], data.truth[batch]
    true_shares = truth.bincount(minlength=data.count) / AUDITED
    accuracy = float((probabilities.argmax(dim=1) == truth).double().mean())
    counted = truth[:SAMPLE].bincount(minlength=data.count) / SAMPLE
    squares["counted"].append(float((counted - true_shares).square().mean()))
    known = [*map(int, fitted.classifier.classes)]
    alone = shares.from_predictions(probabilities[:, known], fitted.classifier.held_out)
    found = {"no sample": dict(zip(known, alone, strict=True))}
    for how, rows in [
        ("random", list(range(SAMPLE))),
        ("--audit", shares.rows_to_audit(probabilities, SAMPLE, seed=seed)),
    ]:
        sampled = torch.isin(torch.arange(AUDITED), torch.tensor(rows))
        own, measured = shares.from_sample(probabilities, truth.where(sampled, -1), sampled)
        found[how] = dict(enumerate(own))
        errors = torch.tensor([each.share for each in own]) - true_shares
        squares[how].append(float(errors.square().mean()))
        cell = holds(measured, accuracy), measured.high - measured.low
        tables.add("audit: holds; width", data.name, f"accuracy, {how}", *cell)
    for how, intervals in found.items():
        for number, each in intervals.items():
            cell = holds(each, float(true_shares[number])), each.high - each.low
            tables.add("audit: holds; width", data.name, f"shares, {how}", *cell)


def doubts(data: Collection, draws: int, tables: Tables) -> None:
    """cleanlab ranks the same labels by logistic regression on the same features, in five folds."""
    for seed in range(draws):
        rows, generator = data.draw("", seed), torch.Generator().manual_seed(seed)
        classes = data.classes[rows]
        present, given = classes.unique(return_inverse=True)
        planted = torch.randperm(len(rows), generator=generator)[: max(1, round(len(rows) / 10))]
        shifts = torch.randint(1, len(present), planted.shape, generator=generator)
        given[planted] = (given[planted] + shifts) % len(present)
        learner = labelled(data.learner, rows, present[given])
        splits = folds(learner.labels, None, seed=seed)
        held = HeldOut.of(splits, learner.logits(splits), learner.labels)
        factor = inverse_temperature(held.logits, held.truth, images=len(rows))
        held = HeldOut(held.rows, factor * held.logits, held.truth, held.classes)
        ours, listed = (
            [row for row, *_ in each] for each in (held.doubts(every=True), held.doubts())
        )

        features = unit(data.train[rows] - data.train.mean(dim=0)).numpy()
        chances = np.zeros((len(rows), len(present)))
        for rest, own in StratifiedKFold(5, shuffle=True, random_state=seed).split(features, given):
            model = LogisticRegression(C=1 / PENALTY).fit(features[rest], given[rest])
            chances[np.ix_(own, model.classes_)] = model.predict_proba(features[own])
        theirs = get_label_quality_scores(given.numpy(), chances).argsort()

        title, fifth = "Planted labels that are found", round(len(rows) / 5)
        right = data.probabilities(learner.fit()).argmax(dim=1) == data.truth
        tables.add(title, data.name, "model's accuracy", float(right.double() @ data.weights))
        for name, found in [("first fifth", ours[:fifth]), ("cleanlab's", theirs[:fifth])]:
            tables.add(title, data.name, name, np.isin(planted, found).mean())
        cell = np.isin(planted, listed).mean(), len(listed) / len(rows)
        tables.add(title, data.name, "as listed; share of labels listed", *cell)


def new_classes(data: Collection, most: int, tables: Tables) -> None:
    """The model's features were learnt with the class present, which the start's were not."""
    title = "A class that was left out: caught at 5% false alarms"
    for number in data.truth.unique()[:most] if data.count > 2 else ():
        rest, is_new = data.classes != number, data.truth == number
        rows, usual = some_of_each(data.classes[rest]), data.weights[~is_new].numpy()
        quantile = partial(np.quantile, q=0.95, weights=usual, method="inverted_cdf")
        for name, train, test, widths in [
            ("model", data.train[rest], data.test, data.widths),
            ("start", data.start[rest], data.start_test, None),
        ]:
            learner = labelled(unlabelled(train, widths), rows, data.classes[rest][rows])
            excess = with_alarm(learner.fit(), train).alarm.excess(test)
            scores = excess, released_alarm(train, test)
            caught = [(s[is_new] > float(quantile(s[~is_new]))).double().mean() for s in scores]
            tables.add(title, data.name, f"{name}'s features: ours; 2fb3449's", *caught)
            if name == "model":
                rings = excess > 0
                cell = rings[is_new].double().mean(), np.average(rings[~is_new], weights=usual)
                tables.add(title, data.name, "as it is set: caught; false alarms", *cell)
        others = rest.nonzero()[:, 0]
        hidden = (~rest).nonzero()[: max(1, len(others) // 30), 0]
        free = torch.cat([others[~torch.isin(others, others[rows])], hidden])
        pool, labels = torch.cat([others[rows], free]), data.classes[others[rows]].tolist()
        picked = pool[rows_to_label(data.train[pool], [*map(str, labels)], 10, seed=0)]
        cell = bool((data.classes[picked] == number).any()), 1 - (1 - len(hidden) / len(free)) ** 10
        tables.add(title, data.name, "hidden as 3%, among 10 suggested; random", *cell)


def released_alarm(train, test):
    """The Mahalanobis distance of 2fb3449."""
    values, vectors = torch.linalg.eigh(train.T.cov().double())
    whitening = vectors / (values.clamp(min=0) + 0.05 * values.mean()).sqrt()
    return ((test - train.mean(dim=0)).double() @ whitening).norm(dim=1)


def main() -> None:
    parts = ["estimates", "doubts", "alarm"]
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--images", type=int, default=600, help="of each collection, at most")
    parser.add_argument("--left-out", type=int, default=1000, help="classes, at most")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args, tables = parser.parse_args(), Tables()
    warnings.simplefilter("ignore")  # scikit-learn finds few labels for so many classes odd
    for path in sorted(args.folder.glob("*.npz")):
        if args.only and path.stem not in args.only:
            continue
        whole = Collection(path, most=args.images)
        if "estimates" in args.parts:
            estimates(whole, args.draws, tables)
            estimates(Collection(path, most=args.images, cut=True), args.draws, tables)
        if "doubts" in args.parts:
            doubts(whole, args.draws, tables)
        if "alarm" in args.parts:
            new_classes(whole, args.left_out, tables)
        print(f"Finished {path.stem}.", file=sys.stderr)
    tables.print()


if __name__ == "__main__":
    main()
