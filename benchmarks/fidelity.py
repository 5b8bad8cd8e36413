"""Our ViT with the published DINOv2 weights against transformers, and the time to `--help`.

python benchmarks/fidelity.py
"""

import statistics
import subprocess
import sys
import timeit

import torch
from common import report
from transformers import AutoModel

from fewlabel.models.bundle import load_bundle
from fewlabel.options.learning import DEFAULT_START


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    ours, theirs = load_bundle(DEFAULT_START).encoder, AutoModel.from_pretrained(DEFAULT_START)
    for size in (224, 56):
        images = torch.randn(8, 3, size, size)
        expected = theirs(images).pooler_output
        difference = float((ours(images) - expected).abs().max())
        report(
            size=size, largest_difference=difference, largest_feature=float(expected.abs().max())
        )
        if difference > 1e-3:
            sys.exit("The two implementations disagree.")
    command = [sys.executable, "-m", "fewlabel", "--help"]
    times = timeit.repeat(
        lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=10
    )
    report(help_seconds=statistics.median(times), slowest=max(times))


if __name__ == "__main__":
    main()
