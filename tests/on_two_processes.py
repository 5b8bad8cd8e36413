"""The script that test_distributed.py runs under torchrun. It saves what it found, as JSON."""

import gc
import json
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from narrow import narrow_networks
from trainers import gradients, trainer_for
from variants import VARIANTS

import fewlabel
from fewlabel.data.images import decode
from fewlabel.runtime.distributed import run_together
from fewlabel.runtime.launch import launch
from fewlabel.runtime.process_group import SINGLE_PROCESS, current_group, using_group
from fewlabel.runtime.signals import raising_on_signals

CASES = [
    *((method, settings, {}) for method, settings in VARIANTS),
    ("msn", {"batch": 13}, {}),  # uneven shares
    ("nnclr", {"architecture": "test_efficientnet"}, {}),  # timm's batch norm with an activation
    ("nnclr", {}, {"checkpoint_activations": True}),
    ("nnclr", {}, {"micro_batch": 4}),
    ("msn", {"architecture": "vit-mini/8", "msn.focal_views": 2}, {"micro_batch": 5}),
]


def smooth_trainer(method, machine, settings):
    """Rounding can tip a ReLU, which changes the gradient by a thousandth and could hide faults."""
    trainer = trainer_for(method, machine=machine, **settings)
    for layers in trainer.method.modules():
        for name, layer in layers.named_children():
            if isinstance(layer, torch.nn.ReLU):
                setattr(layers, name, torch.nn.SiLU())
    return trainer


def compare(method, settings, machine):
    """A step on both processes; then the next one's gradient there, and on one process."""
    machine = machine | {"bfloat16": False}
    trainer = smooth_trainer(method, machine, settings)
    trainer.step(1, 0.3)
    first, second = current_group().gather(trainer.method.state_dict())
    same_state = all(torch.equal(first[name], second[name]) for name in first)
    shared = trainer.find_gradients(2, 0.3)
    if launch().rank:
        return None
    # Batch norm spans a turn on both processes, which is twice the images on one.
    turn = machine.get("micro_batch")
    with using_group(SINGLE_PROCESS):
        alone = smooth_trainer(method, machine | {"micro_batch": turn and 2 * turn}, settings)
    alone.method.load_state_dict(first)
    losses = [shared, alone.find_gradients(2, 0.3)]
    buffers = [
        torch.cat([b.flatten() for b in (torch.ones(1), *t.method.buffers())])
        for t in (trainer, alone)
    ]
    return {
        "case": f"{method} {settings} {machine}",
        "same_state": same_state,
        "losses": [float(metrics["loss"]) for metrics in losses],
        "gradients": gradients(trainer).sub(gradients(alone)).norm().item()
        / gradients(alone).norm().item(),
        "buffers": (buffers[0] - buffers[1]).abs().max().item(),
    }


def commands(data, eleven, model, out):
    counted, plain = [], decode.decode_centre
    decode.decode_centre = lambda path, **options: counted.append(path) or plain(path, **options)
    options = {"precision": "float32", "device": "cpu"}
    embedded = fewlabel.embed(model, eleven, out / "eleven.npz", **options)
    found = {"decoded": len(counted), "paths": embedded.paths, "skipped": len(embedded.skipped)}
    np.save(out / f"returned-{launch().rank}.npy", embedded.embeddings)
    for protocol in ("knn", "linear", "partial"):
        result = fewlabel.evaluate(
            model, data / "train", data / "test", protocol=protocol, **options
        )
        found[protocol] = [result.test_images, result.results[0].accuracy]
    timed = {"test": eleven, "budget": 4, "init": model, "method": "msn"}
    fitted = fewlabel.fit(data / "train", data / "labels.csv", out / "fit", **timed)
    found["fit"] = [fitted.steps, len(fewlabel.predict(out / "fit", eleven).labels)]
    for name, length in (("frozen", {"steps": 0}), ("tuned", {"steps": 4})):
        labels = data / "labels.csv"
        fewlabel.fit(data / "train", labels, out / name, init=model, **length, **options)
    found["timed"] = fewlabel.pretrain(data / "train", out / "timed", budget=3, init=model).steps
    found["suggested"] = fewlabel.suggest(model, eleven, out / "next.csv", n=3, **options).paths
    found["similar"] = fewlabel.search(
        model, eleven, data / "test/down/down00.png", **options
    ).paths
    for name, folder in (("missing", out / "nowhere"), ("different", out / str(launch().rank))):
        try:
            fewlabel.embed(model, folder)
        except fewlabel.InputError as error:
            found[name] = str(error)
    return found


def mishaps(eleven, model):
    """On the second process alone: a signal between two calls, and images that it cannot see."""

    def signalled():
        if launch().rank:
            signal.raise_signal(signal.SIGTERM)
        current_group().gather(None)

    found = {}
    try:
        with raising_on_signals():
            run_together(signalled, "signalled")
    except KeyboardInterrupt:
        found["stopped"] = True
    if launch().rank:
        decode.decode_centre = lambda path, **options: Path("not-mounted").read_bytes()
    try:
        fewlabel.embed(model, eleven)
    except fewlabel.InputError as error:
        found["unmounted"] = str(error)
    return found


if __name__ == "__main__":
    data, eleven, model, out = map(Path, sys.argv[1:])
    gc.freeze()
    with narrow_networks():
        found = commands(data, eleven, model, out)
        found |= mishaps(eleven, model)
        found["steps"] = run_together(lambda: [compare(*case) for case in CASES], "steps")
    (out / f"{launch().rank}.json").write_text(json.dumps(found))
