import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before huggingface_hub is imported
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # older releases would go online
os.environ["OMP_NUM_THREADS"] = "1"  # the tests are small, and run side by side

import gc
import json
import signal
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from fewlabel.cli.main import main

# What needs torch is imported by each fixture: the workers start only once this file is read.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave a million lasting objects, which the garbage collector need not visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEWLABEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def report_warning():
    """Users keep their model when its report fails, and are only warned. A test fails instead."""
    from fewlabel.commands import fit as fit_command

    def fail(error):
        raise error

    warn = fit_command.warn_of_failed_report
    with patch.object(fit_command, "warn_of_failed_report", fail):
        yield warn


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """train/ and test/ with three classes of stripes, and labels.csv with four labels of each."""
    from samples import write_classes

    root = tmp_path_factory.mktemp("data")
    names = write_classes(root / "train", count=16, seed=0)
    write_classes(root / "test", count=6, seed=1)
    rows = [f"{name},{name.split('/')[0]}" for name in names if int(name[-6:-4]) < 4]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
    return root


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """A tiny DINOv2 with random weights, saved by transformers as the hub lays it out."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=32
    )
    folder = tmp_path_factory.mktemp("dinov2")
    Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.fixture
def narrow():
    from narrow import narrow_networks

    with narrow_networks():
        yield


@pytest.fixture(autouse=True)
def no_cached_index(private_cache):
    """A test that finds another's index would take none of the steps that it is about."""
    for file in Path(os.environ["FEWLABEL_CACHE"]).glob("*/*.index"):
        file.unlink()


@pytest.fixture
def no_spare_time():
    """A default `fit` leaves its backbone frozen, in tests of something other than adapting."""
    from narrow import frozen_by_default

    with frozen_by_default():
        yield


@pytest.fixture
def five_folds(monkeypatch):
    """Cross-validate once, not five times, in tests of something other than the estimate."""
    import_module("fewlabel.classify.estimate")  # which keeps the true number for another use
    monkeypatch.setattr("fewlabel.classify.folds.HELD_OUT_ENOUGH", 1)


@pytest.fixture
def signal_at(monkeypatch):
    """Send this process each signal during the given step."""
    from fewlabel.train.trainer import Trainer

    def arrange(step_number, *signals):
        def step(self, number, progress):
            for each in signals * (number == step_number):
                signal.raise_signal(each)
            return plain(self, number, progress)

        monkeypatch.setattr(Trainer, "step", step)

    plain = Trainer.step
    return arrange


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(word) for word in words])
        return Outcome(ending.value.code, *capsys.readouterr())

    return run
