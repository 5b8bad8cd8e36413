"""Reading features in 8-bit integers."""

import numpy as np
import pytest
import torch
from PIL import Image
from trainers import scrambled

import fewlabel
from fewlabel.data.scan import scan
from fewlabel.features import quantised
from fewlabel.features.store import FeatureStore
from fewlabel.models import int8
from fewlabel.models.architectures import named_spec
from fewlabel.models.bundle import Bundle, load_bundle
from fewlabel.models.int8 import Int8Block, error
from fewlabel.models.joined import Ensemble
from fewlabel.models.preprocessing import Preprocessing
from fewlabel.models.resnet import Int8BasicBlock, ResNet
from fewlabel.runtime.batch_norm import batch_norms
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.skipif(
    "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs AVX2"
)


@pytest.fixture
def vit():
    spec = named_spec("vit-mini/4", image_size=16).model_copy(update={"layer_scale": True})
    with torch.no_grad():
        yield Bundle(spec, scrambled(spec.build()), Preprocessing(image_size=16))


@pytest.fixture
def any_size_pays(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(quantised, "_FEWEST_WEIGHTS", 0)


def images_for(bundle):
    coarse = torch.rand(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return bundle.preprocessing.normalise(torch.nn.functional.interpolate(coarse, 16))


def in_integers(encoder):
    return [isinstance(block, Int8Block) for block in encoder.blocks]


@pytest.mark.parametrize("shape", [(1, 7, 5), (3, 64, 16), (390, 384, 1152), (50, 1536, 384)])
def test_no_sum_overflows_with_the_largest_bytes(shape):
    count, inputs, outputs = shape
    weight = torch.rand(outputs, inputs, generator=torch.Generator().manual_seed(0)) ** 8
    weight[::2] *= -1
    given = int8.Bytes(torch.zeros(inputs), torch.ones(inputs), 0, torch.full((inputs,), 255.0))
    rows = torch.full((count, inputs), 255, dtype=torch.uint8)
    found = int8.Product(weight, torch.zeros(outputs), given).to_floats(rows)
    torch.testing.assert_close(found, rows.float() @ weight.T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("overflow", [lambda: True, int8._pairs_overflow], ids=["AVX2", "this CPU"])
def test_it_is_close_to_float32_and_no_image_affects_another(vit, overflow, monkeypatch):
    monkeypatch.setattr(int8, "_pairs_overflow", overflow)
    images, quick = images_for(vit), quantised.in_int8(vit)
    assert in_integers(quick) == [True] * 4 and not any(in_integers(vit.encoder))
    layers = (Ensemble([(vit.spec, each)])(images) for each in (quick, vit.encoder))
    assert 0 < error(*layers) < 0.15
    assert 0 < error(quick(images), vit.encoder(images)) < 0.15
    alone = quick(torch.cat([images[:1], 50 * images[1:]]))[0]
    torch.testing.assert_close(alone, quick(images)[0])


def test_the_class_token_alone_comes_out_as_it_does_among_all(vit):
    quick, images = quantised.in_int8(vit), images_for(vit)
    torch.testing.assert_close(quick(images), quick.forward_intermediates(images)[0])


@pytest.mark.parametrize("side", [1, 3])
def test_no_sum_of_a_convolution_overflows(side):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(64, 32, side).requires_grad_(False)
    layer.weight.copy_(torch.rand_like(layer.weight) ** 8)[::2] *= -1
    given = int8.Bytes(torch.zeros(64), torch.ones(64), 0, torch.full((64,), 255.0))
    maps = torch.full((2, 64, 9, 9), 255, dtype=torch.uint8)
    found = int8.Convolution(layer, given)(maps)
    torch.testing.assert_close(found, layer(maps.float()), rtol=1e-5, atol=1e-3)


@torch.no_grad()
def test_a_resnet_is_close_to_float32_and_no_image_affects_another(monkeypatch):
    monkeypatch.setattr("fewlabel.models.resnet._WIDTHS", (8, 16, 32, 64))
    torch.manual_seed(0)
    resnet, pictures = ResNet("resnet18", 3).eval(), quantised._drawn_pictures(3, 64) - 0.5
    for norm in batch_norms(resnet):
        norm.weight.uniform_(0.5, 1), norm.bias.normal_(std=0.1), norm.running_var.uniform_(1, 2)
    quick, images = resnet.in_int8(pictures[:12]), pictures[12:]
    assert sum(isinstance(each, Int8BasicBlock) for each in quick.modules()) == 8
    found, exact = (each.forward_intermediates(images)[1] for each in (quick, resnet))
    assert all(0 < error(found[layer], exact[layer]) < 0.15 for layer in resnet.layers)
    alone = quick(torch.cat([images[:1], 50 * images[1:]]))[0]
    torch.testing.assert_close(alone, quick(images)[0])


def test_a_block_with_an_outlier_stays_in_floats(vit):
    mlp = vit.encoder.blocks[2].mlp
    mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 5000, 0
    quick, images = quantised.in_int8(vit), images_for(vit)
    assert in_integers(quick) == [True, True, False, True]
    assert error(quick(images), vit.encoder(images)) < 0.15


def test_it_is_made_again_only_when_the_weights_change(vit):
    first = quantised.in_int8(vit)
    assert quantised.in_int8(vit.at_size(32)) is first
    vit.encoder.blocks[1].mlp.fc1.weight.data *= -1
    images = images_for(vit)
    assert error(quantised.in_int8(vit)(images), vit.encoder(images)) < 0.15


def test_it_pays_for_large_encoders_that_it_stays_close_to(vit, monkeypatch):
    assert not quantised.int8_pays(vit)
    monkeypatch.setattr(quantised, "_FEWEST_WEIGHTS", 0)
    assert quantised.int8_pays(vit)
    monkeypatch.setattr(int8, "_MOST_BLOCK_ERROR", np.inf)
    vit.encoder.blocks[2].mlp.fc1.bias[0], vit.encoder.blocks[2].mlp.fc2.weight[:, 0] = 5000, 0
    assert not quantised.int8_pays(vit)


def test_a_quick_store_keeps_its_features_apart_and_obeys_a_precision(data, dinov2, any_size_pays):
    bundle, images = load_bundle(dinov2).at_size(32), scan(data / "test")
    store = FeatureStore(select_hardware("cpu"), quick=True)
    quick = store.read(bundle, images).features
    exact = store.exact().read(bundle, images).features
    assert 0 < error(quick, exact) < 0.15
    named = FeatureStore(select_hardware("cpu", "float32"), quick=True)
    assert not named.hardware_for(bundle).int8


def test_fit_reads_in_integers_but_tests_what_predict_answers(
    data, dinov2, tmp_path, any_size_pays, no_spare_time, monkeypatch
):
    rows, forward = [], Int8Block.forward
    monkeypatch.setattr(Int8Block, "forward", lambda *a, **k: rows.append(1) or forward(*a, **k))
    scored, measure = [], fewlabel.tasks.single_label.SingleLabel.measure
    monkeypatch.setattr(
        "fewlabel.tasks.single_label.SingleLabel.measure",
        lambda own, found, truth: scored.append(found) or measure(own, found, truth),
    )
    options = {"init": dinov2, "image_size": 32, "device": "cpu", "report": False, "budget": "30s"}
    fewlabel.fit(data / "train", data / "train", tmp_path, test=data / "test", **options)
    assert load_bundle(tmp_path).members and len(rows) > 2
    rows.clear()
    predicted = fewlabel.predict(tmp_path, data / "test", device="cpu")
    assert not rows
    np.testing.assert_allclose(
        sorted(predicted.confidences), sorted(scored[0].confidences), atol=0.02
    )


def test_audit_knows_the_images_that_fit_read_in_integers(data, dinov2, tmp_path, any_size_pays):
    options = {"init": dinov2, "image_size": 32, "device": "cpu", "report": False, "steps": 0}
    fewlabel.fit(data / "train", data / "train", tmp_path / "run", **options)
    for original in sorted((data / "train").glob("*/*")):
        copy = tmp_path / "copies" / original.parent.name / f"copy of {original.stem}.bmp"
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(original).save(copy)
    for folder in (data / "train", tmp_path / "copies"):
        assert fewlabel.audit(tmp_path / "run", folder, folder, device="cpu").sample == 0
    assert fewlabel.audit(tmp_path / "run", data / "test", data / "test", device="cpu").sample


def test_int8_is_offered_for_vits_alone(data, dinov2, tmp_path):
    plain, quick = (fewlabel.embed(dinov2, data / "test", precision=p) for p in ("float32", "int8"))
    assert 0 < error(torch.tensor(quick.embeddings), torch.tensor(plain.embeddings)) < 0.15
    fewlabel.pretrain(data / "test", tmp_path, init=None, steps=0)
    with pytest.raises(fewlabel.InputError, match="for ViTs"):
        fewlabel.embed(tmp_path, data / "test", precision="int8")
