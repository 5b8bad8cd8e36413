"""Seeded runs must give the losses and weights in pinned.json, which a refactor never changes.

After a deliberate change to what is learnt, `python tests/test_pinned.py` writes that file again.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from safetensors.numpy import load_file

import fewlabel
from fewlabel.methods import METHODS

PINNED = Path(__file__).with_name("pinned.json")
SAMPLE = Path(__file__).parent / "formats" / "v2-runs"
IMAGES, LABELS, START = (SAMPLE / n for n in ("images.npy", "labels.csv", "start.safetensors"))
OPTIONS = {"init": START, "device": "cpu", "precision": "float32"}
FITS = {
    "default fit": {},  # so small a collection gets all of its steps, images and views
    "fit that tunes the encoder": {"steps": 8},
    "fit of the frozen start": {"steps": 0},
}


def weight_changes(model):
    """Eight random projections of how far the weights have moved from the start's.

    Biases are left out: some have a gradient of pure rounding, which Adam magnifies.
    """
    start, weights = load_file(START), load_file(model / "model.safetensors")
    names = sorted(name for name in weights if name.startswith("encoder.") and "bias" not in name)
    moves = [weights[name] - start.get(name.removeprefix("encoder."), 0) for name in names]
    moves = np.concatenate([move.ravel() for move in moves])
    return (np.random.RandomState(0).randn(8, len(moves)) @ moves).tolist()


def outcome(case, out):
    if case in METHODS:
        result = fewlabel.pretrain(IMAGES, out, method=case, steps=4, **OPTIONS)
        return {"loss": result.loss, "weights": weight_changes(out)}
    result = fewlabel.fit(IMAGES, LABELS, out, report=False, **FITS[case], **OPTIONS)
    training = json.loads((out / "run.json").read_text()).get("training") or {}
    predictions = fewlabel.predict(out, IMAGES, precision="float32", device="cpu")
    return {
        "loss": training.get("loss", 0),
        "weights": weight_changes(out / "learnt") if result.steps else [0.0],
        "steps": result.steps,
        "votes": result.votes,
        "unlabelled_used": result.unlabelled_used,
        "estimate": result.estimate.accuracy,
        "confidences": predictions.confidences[9:17],
    }


@pytest.mark.parametrize("case", [*METHODS, *FITS])
def test_a_seeded_run_repeats(case, tmp_path):
    found, pinned = outcome(case, tmp_path / "run"), json.loads(PINNED.read_text())[case]
    # The tolerances allow for the rounding of another CPU.
    weights, expected = np.array(found.pop("weights")), np.array(pinned.pop("weights"))
    assert np.linalg.norm(weights - expected) <= 0.02 * np.linalg.norm(expected)
    assert found.pop("loss") == pytest.approx(pinned.pop("loss"), rel=1e-3)
    assert found == {name: pytest.approx(value, abs=0.02) for name, value in pinned.items()}


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        outcomes = {case: outcome(case, Path(folder, case)) for case in [*METHODS, *FITS]}
    PINNED.write_text(json.dumps(outcomes, indent=1) + "\n")
