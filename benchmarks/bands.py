"""`fit` on multi-band tiles, with all their bands and with red, green and blue alone.

python benchmarks/bands.py CLASS_FOLDERS

Each split labels half of every class and tests on the other half.
"""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from common import report

import fewlabel
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.data.labels.tables import write_table
from fewlabel.evaluation.subsets import draw_shots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rgb", type=int, nargs=3, default=[4, 3, 2], help="Sentinel-2's")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    every = read_class_folders(args.folder)
    for bands in (None, args.rgb):
        results = []
        for split in range(args.splits):
            labels = draw_shots(every, min(every.counts().values()) // 2, seed=0, draw=split).labels
            with TemporaryDirectory() as work:
                test, out = Path(work) / "test.csv", Path(work) / "run"
                write_table(test, ("path", "label"), every.labels.items() - labels.items())
                options = {"test": test, "bands": bands, "steps": args.steps}
                results.append(fewlabel.fit(args.folder, labels, out, **options))
        for name, scores in (("start", [r.start for r in results]), ("fit", results)):
            values = [each.test.accuracy for each in scores]
            report(bands=bands or "all", model=name, mean=statistics.fmean(values), each=values)


if __name__ == "__main__":
    main()
