"""From starting Python to the answer for one image, beside ONNX Runtime and a bare `import torch`.

python benchmarks/one_image.py RUN IMAGE

Each is a process of its own, and they take turns. The export to ONNX is timed once.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from common import report

ONNX_RUNTIME = """
import sys, numpy, onnxruntime, PIL.Image
session = onnxruntime.InferenceSession(sys.argv[1])
image = PIL.Image.open(sys.argv[2]).convert("RGB").resize(session.get_inputs()[0].shape[2:])
session.run(None, {"images": numpy.asarray(image, "float32").transpose(2, 0, 1)[None] / 255})
"""
LOAD = "import sys, fewlabel; fewlabel.load(sys.argv[1])"


def timed(*words: object) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - began, sum(after[:2]) - sum(before[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        onnx = Path(folder, "model.onnx")
        found = {"export": [timed("-m", "fewlabel", "export", args.run, "--out", onnx)]}
        cases = {
            "import torch": ["-c", "import torch"],
            "predict": ["-m", "fewlabel", "predict", args.run, args.image],
            "load": ["-c", LOAD, args.run],
            "ONNX Runtime": ["-c", ONNX_RUNTIME, onnx, args.image],
        }
        for _ in range(args.rounds):
            for name, words in cases.items():
                found.setdefault(name, []).append(timed(*words))
    for name, timings in found.items():
        clock, processor = map(statistics.median, zip(*timings, strict=True))
        report(case=name, seconds=round(clock, 2), processor_seconds=round(processor, 2))


if __name__ == "__main__":
    main()
