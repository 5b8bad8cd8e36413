"""Whether the labelling page's estimate follows the truth, as a simulated user answers it.

python benchmarks/labelling.py MODEL DATA [DATA ...]

Each DATA holds train/ and test/ of class folders. The user gives each suggested image the name of
its folder. The truth is the accuracy of the page's own classifier on test images.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from common import report

from fewlabel.data.images.scan import first, in_sample_order, scan
from fewlabel.data.labels.labelled import Labelled
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.suggester import Suggester
from fewlabel.models.bundle import load_bundle
from fewlabel.runtime.hardware import select_hardware

_ROUND = 10  # answers between two looks at the page's model


def sitting(store, bundle, images, test, seed, most):
    """After each round: the number of labels, the estimate or None, and the truth."""
    labels = {}

    def labelled():
        return Labelled({name: images[name] for name in labels}, dict(labels))

    suggester = Suggester(store, bundle, images, labelled, (), suggests=True, seed=seed)
    suggester.pool.add_stored()
    while len(labels) < most:
        suggester.step()
        free = [name for name in suggester.suggested if name not in labels]
        labels |= {name: name.split("/")[0] for name in free[:_ROUND]}
        suggester.step()
        if classifier := suggester.assessment.classifier:
            guesses = classifier.predict(suggester.pool.represented(test.features))
            truth = statistics.fmean(map(str.startswith, test.names, (f"{g}/" for g in guesses)))
            judged = suggester.assessment.judged
            yield len(labels), judged and judged.estimate, truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, nargs="+")
    for name, default in (
        ("size", 84),
        ("images", 800),
        ("test", 400),
        ("labels", 100),
        ("seeds", 3),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    public = load_bundle(args.model)
    bundle = replace(public.at_size(args.size), size_is_settled=False)
    for data in args.data:
        store = FeatureStore(select_hardware(), quick=True)
        images, held = (
            first(in_sample_order(scan(data / part), 0), count)
            for part, count in (("train", args.images), ("test", args.test))
        )
        store.read_pooled([bundle], images)
        test, looks = store.read_pooled([bundle], held), []
        for seed in range(args.seeds):
            own = list(sitting(store, bundle, images, test, seed, args.labels))
            looks += [(estimate, truth) for _, estimate, truth in own if estimate]
            shown = {n: [e and round(100 * e.accuracy), round(100 * t)] for n, e, t in own}
            report(data=data.name, seed=seed, estimate_and_truth_by_labels=shown)
        if looks:
            report(
                data=data.name,
                shown=len(looks),
                held=sum(e.low <= truth <= e.high for e, truth in looks),
                too_high=sum(truth < e.low for e, truth in looks),
                mean_error=round(100 * statistics.fmean(e.accuracy - t for e, t in looks), 1),
                mean_width=round(100 * statistics.fmean(e.high - e.low for e, _ in looks), 1),
            )


if __name__ == "__main__":
    main()
