import shutil
import signal

import numpy as np
import pytest
import torch
from narrow import narrow_networks
from safetensors.torch import load_file
from samples import CLASSES

import fewlabel
from fewlabel.augment.views import Augmentation, ViewSpec
from fewlabel.data.images.bands import PICTURES
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.evaluation import finetune
from fewlabel.evaluation.subsets import choose_subsets, hold_out
from fewlabel.methods.batch import Batch, View
from fewlabel.methods.supervised import Supervised
from fewlabel.models.architectures import named_spec
from fewlabel.models.identity import Identity
from fewlabel.options.comparing import PROTOCOLS, ProtocolOptions
from fewlabel.runtime.batch_norm import batch_norms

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


REGULARISED = {"protocol": "finetune", "drop_path": 0.5, "mixup": 0.8, "cutmix": 1, "epochs": 4}


def test_an_interrupted_tuning_ends_as_an_unbroken_one(dinov2, data, tmp_path, signal_at, capsys):
    def weights(folder, **changes):
        options = REGULARISED | {"shots": 4, "draws": 2, "image_size": 8} | changes
        fewlabel.evaluate(dinov2, data / "train", data / "test", checkpoints=folder, **options)
        return {file.parent.name: load_file(file) for file in folder.glob("*/*.safetensors")}

    whole = weights(tmp_path / "whole")
    signal_at(1, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        weights(tmp_path / "broken")
    signal_at(-1)
    torch.testing.assert_close(weights(tmp_path / "broken"), whole, rtol=0, atol=0)
    assert len(whole) == 2 and capsys.readouterr().err.count("Resuming after step 2.") == 1
    weights(tmp_path / "whole")
    assert "Trained for" not in capsys.readouterr().err
    others = weights(tmp_path / "whole", draws=1, mixup=0.2).keys() - whole.keys()
    assert len(others) == 1 and "Resuming" not in capsys.readouterr().err


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1), (0.8, 1)])
def test_a_mixed_image_has_as_much_of_each_class_as_its_label(mixup, cutmix):
    def render(places):  # an image is white in its class's channel
        return torch.eye(4)[places, :, None, None].expand(-1, -1, 9, 9)

    method = Supervised(Identity(4), ViewSpec(9, Augmentation()), 4, mixup=mixup, cutmix=cutmix)
    view, are_boxes = View(1, torch.arange(4), render, None), set()
    for seed in range(20):
        batch = Batch(
            [view], torch.arange(4), torch.arange(4), torch.Generator().manual_seed(seed), 0, None
        )
        mixed, shares = method.mixed(batch)
        pixels = torch.cat([mixed.render(part) for part in torch.arange(4).split(3)])
        torch.testing.assert_close(pixels.mean(dim=(2, 3)), shares)
        are_boxes.add(bool((pixels == pixels.round()).all()))
    assert (False in are_boxes, True in are_boxes) == (bool(mixup), bool(cutmix))


@pytest.mark.parametrize("name", ["vit-mini/4", "test_resnet"])
def test_paths_are_dropped_for_each_image_and_only_in_training(name):
    torch.manual_seed(0)
    encoder = named_spec(name, image_size=8, channels=3).build().eval()
    for weight in encoder.parameters():  # timm starts each branch at zero
        torch.nn.init.normal_(weight, std=0.3)
    copies = torch.randn(1, 3, 8, 8).expand(16, -1, -1, -1)
    before = encoder(copies)
    encoder.drop_paths(0.5)
    assert torch.equal(encoder.eval()(copies), before)
    encoder.train()
    for norm in batch_norms(encoder):
        norm.eval()
    assert encoder(copies).std(dim=0).max() > 1e-3


def test_a_regulariser_that_would_do_nothing_is_refused(model, data, tmp_path):
    for options, message in [
        ({"protocol": "knn", "mixup": 1}, "no use for --mixup"),
        ({"checkpoints": tmp_path}, "no use for --checkpoints"),
        ({"protocol": "partial", "checkpoints": data / "labels.csv"}, "Change --checkpoints"),
        ({"protocol": "partial", "drop_path": 1}, "is a chance"),
        ({"protocol": "finetune", "drop_path": 0.1}, "needs residual blocks"),
    ]:
        with pytest.raises(fewlabel.InputError, match=message):
            fewlabel.evaluate(model, data / "train", data / "test", **options)
