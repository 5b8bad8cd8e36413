import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from processes import ended, started

import fewlabel
from fewlabel.data.scan import scan
from fewlabel.exporting import shared, to_transformers
from fewlabel.exporting.export import _notes
from fewlabel.features.extract import embed_images, encoder_inputs
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.convnet import ConvNetSpec
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.vit import ViTSpec
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.usefixtures("five_folds")
VIT = ViTSpec(patch_size=4, width=32, depth=1, heads=2, mlp_width=64, grid=6)
CLASSES = ("<b>é", "b", "c")


def saved_run(folder, spec, size=16):
    """Random weights, at a size for which a ViT's positions must be resized."""
    torch.manual_seed(0)
    encoder = spec.build()
    for weight in encoder.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    encoder.train()(torch.randn(4, 3, size, size))  # moves batch norm's statistics
    classifier = Classifier(
        CLASSES, 0.1 * torch.randn(encoder.width), torch.randn(3, encoder.width)
    )
    save_bundle(Bundle(spec, encoder, Preprocessing(image_size=size), classifier), folder)
    return folder


def test_other_libraries_agree_without_fewlabel(cli, data, dinov2, tmp_path):
    public = load_bundle(dinov2)
    block = saved_run(tmp_path / "block", public.spec, 32)
    smooth = VIT.model_copy(update={"antialias_positions": True})
    registers = smooth.model_copy(update={"registers": 2, "layer_scale": True})
    cases = [
        (block, ["onnx", "timm", "transformers"], None),
        (block, ["timm", "transformers"], 44),
        (saved_run(tmp_path / "smooth", smooth), ["timm", "transformers"], None),
        (saved_run(tmp_path / "registers", registers), ["onnx", "timm", "transformers"], 20),
        (
            saved_run(tmp_path / "resnet", named_spec("test_resnet", image_size=32), 32),
            ["timm"],
            None,
        ),
        (saved_run(tmp_path / "convnet", named_spec("convnet", image_size=20), 20), ["timm"], None),
    ]
    image, expected = data / "test" / "down" / "down00.png", {}
    for run, formats, size in cases:
        classifier = load_bundle(run).classifier
        features = fewlabel.embed(
            run, image, image_size=size, precision="float32", device="cpu"
        ).embeddings
        for kind in formats:
            out = str(tmp_path / f"{run.name}-{size}.{kind}")
            sized = ["--image-size", size] if size else []
            result = cli("export", run, "--format", kind, "--out", out, *sized, "--json").json
            assert result["difference"] < 1e-4
            expected[out] = classifier, torch.from_numpy(features)
    with started(["without_fewlabel.py", image, tmp_path / "found.json", *expected]) as (process,):
        status, _, err = ended(process)
    assert status == 0, err
    found = json.loads((tmp_path / "found.json").read_text())
    for out, (classifier, features) in expected.items():
        classes, probabilities, embedding = found[out]
        assert classes == list(classifier.classes), out
        padding = [0] * 768 * ("convnet" in out)
        assert embedding == pytest.approx(features[0].tolist() + padding, abs=1e-4), out
        assert probabilities == pytest.approx(
            classifier.probabilities(features)[0].tolist(), abs=1e-4
        )


def test_an_export_that_drifts_is_not_written(cli, tmp_path, monkeypatch):
    run = saved_run(tmp_path / "run", VIT)
    plain = to_transformers._renamed
    monkeypatch.setattr(shared, "linear_head", lambda own: (own.weight, torch.zeros(3)))
    monkeypatch.setattr(
        to_transformers, "_renamed", lambda vit: plain(vit) | {"layernorm.bias": torch.zeros(32)}
    )
    for kind in ("timm", "transformers"):
        outcome = cli("export", run, "--format", kind, "--out", tmp_path / "out")
        assert outcome.status == 1 and "differs from the original" in outcome.err
    assert list(tmp_path.iterdir()) == [run]


def test_an_encoder_alone_is_exported_and_read_back(data, dinov2, tmp_path):
    original = fewlabel.embed(dinov2, data / "test", precision="float32").embeddings
    for kind in ("timm", "transformers"):
        assert fewlabel.export(dinov2, tmp_path / kind, format=kind).classes is None
        again = fewlabel.embed(tmp_path / kind, data / "test", precision="float32").embeddings
        assert again == pytest.approx(original, abs=1e-4)


def test_an_earlier_model_that_holds_single_images_says_so():
    earlier = load_bundle(Path(__file__).parent / "formats" / "v4" / "joined")
    assert "holds the features of" in "".join(_notes(earlier, "onnx"))
    alarm = replace(earlier.classifier.alarm, known=None)
    today = replace(earlier, classifier=replace(earlier.classifier, alarm=alarm))
    assert "holds the features of" not in "".join(_notes(today, "onnx"))


def test_refusals(cli, tmp_path):
    run = saved_run(tmp_path / "run", VIT)
    convnet = saved_run(tmp_path / "convnet", named_spec("convnet", image_size=16))
    assert cli("export", run, "--format", "timm", "--out", tmp_path / "out").status == 0
    for model, kind, out, phrase, *more in [
        (run, "timm", tmp_path / "out", "--overwrite"),
        (run, "timm", run, "would replace the model", "--overwrite"),
        (run, "timm", convnet, "would be lost", "--overwrite"),
        (run, "onnx", tmp_path, "is a folder"),
        (run, "pickle", tmp_path / "new", "'onnx', 'timm'"),
        (run, "timm", tmp_path / "new", "patch size", "--image-size", 18),
        (convnet, "transformers", tmp_path / "new", "--format onnx"),
    ]:
        outcome = cli("export", model, "--format", kind, "--out", out, *more)
        assert outcome.status == 2 and phrase in outcome.err
    assert not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def joined(data, tmp_path_factory):
    """A `fit` on a ViT that is wide enough to quantise, and a convnet."""
    root = tmp_path_factory.mktemp("joined")
    wide = VIT.model_copy(update={"width": 128, "mlp_width": 256})
    starts = [saved_run(root / "vit", wide), saved_run(root / "convnet", ConvNetSpec(widths=(8,)))]
    shutil.copytree(data / "train", root / "images")
    options = {"init": starts, "image_size": 16, "report": False}
    fewlabel.fit(root / "images", data / "labels.csv", root / "run", **options)
    assert len(load_bundle(root / "run").members) > 1
    return root / "run"


def without_its_record(run, folder):
    save_bundle(load_bundle(run), folder)
    return folder


@pytest.mark.xdist_group("joined export")
def test_a_joined_model_is_distilled_into_its_first_encoder(joined, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewlabel.commands.export._LEAST_AGREEMENT", 0)
    result = fewlabel.export(joined, tmp_path / "out", format="timm")
    assert f"{result.agreement:.1%}" in result.notes[-1]
    model = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    expected = fewlabel.predict(joined, data / "train")
    hardware = select_hardware("cpu", "float32")
    batches = encoder_inputs(load_bundle(joined), scan(data / "train"), hardware, {})
    numbers = torch.cat([model(pixels).argmax(dim=1) for _, pixels in batches])
    answers = [result.classes[number] for number in numbers]
    assert len(set(answers)) == 3 and np.mean(np.equal(answers, expected.labels)) > 0.9


@pytest.mark.xdist_group("joined export")
def test_a_first_encoder_that_cannot_give_the_answers_is_refused(cli, joined, data, tmp_path):
    """With more features than images it could learn them by heart, which must not count."""

    def noise(*arguments):
        found = embed_images(*arguments)
        return replace(found, features=torch.randn_like(found.features))

    bare = without_its_record(joined, tmp_path / "bare")
    words = ["--format", "transformers", "--out", tmp_path / "out"]
    assert "Give --images" in cli("export", bare, *words).err
    with patch("fewlabel.pipeline.distill.embed_images", noise):
        outcome = cli("export", bare, *words, "--images", data / "train")
    assert outcome.status == 2 and not (tmp_path / "out").exists()
    assert f"fewlabel distill {bare} {data / 'train'} --out student --student {bare}" in outcome.err


@pytest.mark.xdist_group("joined export")
def test_int8_is_smaller_and_says_what_it_lost_on_real_images(cli, joined, data, tmp_path):
    run = without_its_record(joined, tmp_path / "run")
    words = ["export", run, "--int8", "--overwrite", "--json", "--out", tmp_path / "m.onnx"]
    assert "Give --images" in cli(*words).err
    found = cli(*words, "--images", data / "train").json["int8"]
    assert found["images"] == 32 and 0 < found["change"] < 0.05
    assert found["bytes"] == (tmp_path / "m.onnx").stat().st_size
    weights = sum(weight.numel() for weight in load_bundle(run).plain.encoder.parameters())
    assert found["original_bytes"] - found["bytes"] > 2 * weights
    metadata = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == ["across", "checks", "down"]
    written = (tmp_path / "m.onnx").read_bytes()
    for path in (sys.prefix, *fewlabel.__path__, data, tmp_path):
        assert str(path).encode() not in written
