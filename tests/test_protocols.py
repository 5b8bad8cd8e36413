import shutil

import numpy as np
import pytest
import torch
from narrow import narrow_networks
from samples import CLASSES

import fewlabel
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.evaluation import finetune
from fewlabel.evaluation.subsets import choose_subsets, hold_out
from fewlabel.options.comparing import PROTOCOLS, ProtocolOptions

pytestmark = pytest.mark.xdist_group("protocols")  # so that `model` is trained once
SWEEPS = {"finetune": [1e30, 1e-3, 1e-9], "partial": [1e-3, 1e-9]}


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with narrow_networks():
        fewlabel.pretrain(data / "train", folder, steps=80, init=None)
    return folder


def subsets_of(data, **asked):
    return choose_subsets(
        read_class_folders(data / "train"), ProtocolOptions(**asked), PICTURES, {}
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_classifies_and_never_learns_from_test_labels(protocol, model, data, tmp_path):
    def score(test):
        options = {"learning_rate": SWEEPS[protocol], "epochs": 20} if protocol in SWEEPS else {}
        result = fewlabel.evaluate(model, data / "train", test, protocol=protocol, **options)
        return result.results[-1]

    for old, new in zip(CLASSES, np.roll(CLASSES, 1), strict=True):
        shutil.copytree(data / "test" / old, tmp_path / new)
    honest, wrong = score(data / "test"), score(tmp_path)
    assert honest.accuracy == pytest.approx(honest.balanced_accuracy) and honest.top5 == 1
    assert honest.accuracy > 0.8 and wrong.accuracy < 0.2
    assert honest.chosen == wrong.chosen
    assert bool(honest.chosen) == (protocol not in ("lowshot", "knn"))


@pytest.mark.parametrize(
    ("protocol", "trained"),
    [
        ("partial", {"blocks.1", "norm"}),
        ("finetune", {"blocks.0", "blocks.1", "norm", "patch_embed"}),
    ],
)
def test_which_weights_a_protocol_trains(protocol, trained, dinov2, data, monkeypatch):
    def watched(trainer, *rest):
        encoder = trainer.method.encoder
        parts = ("patch_embed", "blocks.0", "blocks.1", "norm")
        before = {p: next(encoder.get_submodule(p).parameters()).clone() for p in parts}
        run_loop(trainer, *rest)
        for part, weight in before.items():
            if not torch.equal(weight, next(encoder.get_submodule(part).parameters())):
                moved.add(part)

    run_loop, moved = finetune.run_loop, set()
    monkeypatch.setattr(finetune, "run_loop", watched)
    fewlabel.evaluate(dinov2, data / "train", data / "test", protocol=protocol, epochs=3)
    assert moved == trained


def test_a_percentage_is_of_each_class_and_at_least_one(data):
    few, half = subsets_of(data, percent=[1, 50], draws=2)
    assert [draw.counts() for draw in few.draws] == [dict.fromkeys(CLASSES, 1)] * 2
    assert half.draws[0].counts() == dict.fromkeys(CLASSES, 8)
    assert half.draws[0].images != half.draws[1].images


def test_the_validation_split_is_apart_and_holds_every_class(data):
    rest, held = hold_out(read_class_folders(data / "train"), seed=0)
    assert (held.counts(), len(rest)) == (dict.fromkeys(CLASSES, 3), 39)
    assert not rest.images.keys() & held.images.keys()


def test_fixed_lists_replace_the_draws(cli, model, data, tmp_path):
    (tmp_path / "a.txt").write_text("across00.png\nchecks00.png\ndown00.png\n")
    (tmp_path / "b.txt").write_bytes(
        b"\xef\xbb\xbf.\\across\\across01.png\r\n\r\nchecks/checks01.png\r\n down01.png"
    )
    lists = [tmp_path / "a.txt", tmp_path / "b.txt"]
    (listed,) = subsets_of(data, subset=lists)
    assert list(listed.draws[1].images) == [f"{kind}/{kind}01.png" for kind in CLASSES]
    words = ["evaluate", model, "--train", data / "train", "--test", data / "test"]
    (row,) = cli(*words, "--subset", *lists, "--json").json["results"]
    assert (row["shots"], row["draws"], row["labels"]) == (1, 2, 3)
