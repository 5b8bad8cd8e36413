import json
from dataclasses import replace

import onnxruntime
import pytest
import torch
from processes import ended, started

import fewlabel
from fewlabel.exporting import shared, to_transformers
from fewlabel.features.representation import learn_whitening
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, load_bundle, save_bundle
from fewlabel.models.classifier import Classifier
from fewlabel.models.joined import Joined
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.vit import ViTSpec

pytestmark = pytest.mark.usefixtures("five_folds")
VIT = ViTSpec(patch_size=4, width=32, depth=1, heads=2, mlp_width=64, grid=6)
CLASSES = ("<b>é", "b", "c")


def saved_run(folder, spec, size=16, representation=None):
    """Random weights, at a size for which a ViT's positions must be resized."""
    torch.manual_seed(0)
    encoder = spec.build()
    for weight in encoder.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    if representation:
        encoder.representation = representation
    classifier = Classifier(
        CLASSES, 0.1 * torch.randn(encoder.width), torch.randn(3, encoder.width)
    )
    save_bundle(Bundle(spec, encoder, Preprocessing(image_size=size), classifier), folder)
    return folder


def test_other_libraries_agree_without_fewlabel(cli, data, dinov2, tmp_path):
    fitted = tmp_path / "fitted"
    fewlabel.fit(
        data / "train", data / "labels.csv", fitted, init=dinov2, steps=2, recipe="nnclr-last-block"
    )
    learnt = load_bundle(fitted / "learnt" if (fitted / "learnt").exists() else fitted)
    block = tmp_path / "block"
    save_bundle(replace(learnt, classifier=load_bundle(fitted).classifier), block)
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
        assert embedding == pytest.approx(features[0].tolist(), abs=1e-4), out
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
        (convnet, "timm", tmp_path / "new", "--format onnx"),
        (convnet, "transformers", tmp_path / "new", "--format onnx"),
    ]:
        outcome = cli("export", model, "--format", kind, "--out", out, *more)
        assert outcome.status == 2 and phrase in outcome.err
    assert not (tmp_path / "new").exists()


def test_int8_is_smaller_and_says_what_it_lost_on_real_images(cli, data, tmp_path):
    wide = VIT.model_copy(update={"width": 128, "mlp_width": 256})
    members = [(spec, spec.build()) for spec in (wide, named_spec("convnet", image_size=16))]
    widths = [each.pooled_widths(16) for _, each in members]
    pooled = torch.randn(3, 40, sum(map(sum, widths)))
    whitening = learn_whitening(pooled[0], widths, pooled[1:])
    run = saved_run(tmp_path / "run", Joined(members, whitening).spec, representation=whitening)
    words = ["export", run, "--int8", "--overwrite", "--json", "--out", tmp_path / "m.onnx"]
    assert "Give --images" in cli(*words).err
    found = cli(*words, "--images", data / "train").json["int8"]
    assert found["images"] == 32 and 0 < found["change"] < 0.05
    assert found["bytes"] == (tmp_path / "m.onnx").stat().st_size < 0.6 * found["original_bytes"]
    metadata = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == list(CLASSES)
