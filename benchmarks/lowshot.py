"""Five-shot accuracy after `pretrain`, from the default start and from scratch.

python benchmarks/lowshot.py DATA WORK [CASE ...]

DATA holds train/ and test/ with class folders. WORK is a new folder for the runs.
"""

import argparse
from pathlib import Path

from common import fewlabel, report

from fewlabel.options.learning import DEFAULT_START

CONTINUED = ["--steps", 600, "--set", "batch_size=64"]  # 38,400 images
FIVE_MINUTES = ["--init", "none", "--budget", "5m"]
CASES = {
    "frozen": None,
    "msn": ["--method", "msn", *CONTINUED],
    "nnclr": ["--method", "nnclr", *CONTINUED],
    "msn-scratch": ["--method", "msn", *FIVE_MINUTES],
    "nnclr-scratch": ["--method", "nnclr", *FIVE_MINUTES],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seed", default=0)
    parser.add_argument("--frozen-size", default=84)
    args = parser.parse_args()
    train, test = args.data / "train", args.data / "test"
    for case in args.cases:
        model, figures = [DEFAULT_START, "--image-size", args.frozen_size], {}
        if options := CASES[case]:
            model = [args.work / f"{case}-{args.seed}"]
            run = fewlabel("pretrain", train, "--out", *model, "--seed", args.seed, *options)
            figures = {"images_seen": run.result["images_seen"], "seconds": round(run.seconds)}
        scored = fewlabel("evaluate", *model, "--train", train, "--test", test, "--shots", 5).result
        report(case=case, image_size=scored["image_size"], **scored["results"][0], **figures)


if __name__ == "__main__":
    main()
