"""`distill` on the runs that accuracy.py left, and `export --int8` of the student.

python benchmarks/distill.py DATA WORK [--only NAME ...] [--budget T]
"""

import argparse
from pathlib import Path

import numpy as np
from accuracy import classify
from collection import open_collection
from common import fewlabel as command
from common import report

import fewlabel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=["eurosat", "blood", "waste"])
    parser.add_argument("--budget", default="5m")
    args = parser.parse_args()
    for name in args.only:
        teacher, student = args.work / name / "run-0", args.work / name / "student"
        tested = np.load(args.work / name / "test.npz")
        truth = tested["test_labels"]
        images = open_collection(args.data, name, args.work.parent / "data", test_images=len(truth))
        done = command("distill", teacher, images.train, "--out", student, "--budget", args.budget)
        predicted = fewlabel.predict(student, images.test)
        right = [
            Path(p).parent.name == c for p, c in zip(predicted.paths, predicted.labels, strict=True)
        ]
        report(
            collection=name,
            teacher=np.mean(classify(teacher, tested["test"]) == truth),
            student=np.mean(right),
            unfamiliar=np.mean(predicted.unfamiliar),
            **{
                key: done.result[key]
                for key in ("agreement", "speed_up", "bytes", "images", "steps")
            },
            seconds=done.seconds,
            gigabytes=done.peak_gigabytes,
        )
        words = "export", student, "--int8", "--out", student / "int8.onnx", "--overwrite"
        report(collection=name, **command(*words).result["int8"])


if __name__ == "__main__":
    main()
