"""The feature store: what it saves, and that it never answers for another image or encoder."""

import shutil
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch

import fewlabel
from fewlabel.augment.views import Augmentation
from fewlabel.data.scan import scan
from fewlabel.features import store as store_module
from fewlabel.features.extract import Views, embed_images, inference_batch_size, seconds_per_image
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.session import open_session
from fewlabel.models.bundle import load_bundle
from fewlabel.options.labelling import LabelOptions
from fewlabel.runtime.cache import collections
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.usefixtures("five_folds", "no_spare_time")
CPU = select_hardware("cpu", "float32")


@pytest.fixture(autouse=True)
def embedded(tmp_path, monkeypatch):
    """How often each image has been embedded, by encoder and size. The cache starts empty."""
    counts, extract = Counter(), store_module.extract

    def counting(bundle, images, hardware, skipped, views):
        for chunk in extract(bundle, images, hardware, skipped, views):
            weights = float(sum(weight.detach().sum() for weight in bundle.encoder.parameters()))
            counts.update((weights, bundle.image_size, images[name], views) for name in chunk)
            yield chunk

    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store_module, "extract", counting)
    return counts


def read(bundle, folder, hardware=CPU, **options):
    return FeatureStore(hardware).read(bundle, scan(folder), **options).features


def test_every_command_finds_the_index_that_label_left(embedded, data, dinov2, tmp_path):
    images, labels = data / "train", shutil.copy(data / "labels.csv", tmp_path)
    with open_session(LabelOptions(dinov2, images, labels)) as session:
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("cache/*/*.index")) or session.suggester.index is None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    after_label = embedded.copy()
    fewlabel.fit(images, labels, tmp_path / "run", init=dinov2)
    fewlabel.search(dinov2, images, images / "down" / "down00.png")
    fewlabel.suggest(dinov2, images, labels=labels, n=3)
    fewlabel.inspect(images, model=dinov2)
    fewlabel.search(tmp_path / "run", images, images / "down" / "down00.png")
    assert embedded == after_label


def test_a_view_does_not_depend_on_the_other_images(data, dinov2):
    bundle, images = load_bundle(dinov2), scan(data / "test")
    views, last = Views(Augmentation(), side=24, seed=0), dict(list(images.items())[-2:])
    together = FeatureStore(CPU).read(bundle, images, views=views).features[-2:]
    fewlabel.cache(clear=True)
    torch.testing.assert_close(FeatureStore(CPU).read(bundle, last, views=views).features, together)
    for other in (None, replace(views, number=1), replace(views, seed=1)):
        found = FeatureStore(CPU).read(bundle, last, views=other).features
        assert not torch.allclose(found, together, atol=1e-3)


def test_features_that_overflow_half_precision_are_computed_again(data, dinov2):
    bundle = load_bundle(dinov2)
    bundle.encoder.blocks[0].mlp.fc1.weight.data *= 1e7
    expected = read(bundle, data / "test")
    torch.testing.assert_close(
        read(bundle, data / "test", select_hardware("cpu", "float16")), expected
    )
    bundle.encoder.norm.bias.data[0] = torch.nan
    with pytest.raises(fewlabel.InputError, match="not numbers"):
        read(bundle, data / "test")


def test_a_batch_that_does_not_fit_in_memory_is_halved(data, dinov2):
    def small_memory(encoder, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    bundle, images = load_bundle(dinov2), scan(data / "test")
    expected = embed_images(bundle, images, CPU, {}).features
    bundle.encoder.register_forward_pre_hook(small_memory)
    torch.testing.assert_close(embed_images(bundle, images, CPU, {}).features, expected)


def test_a_slow_first_batch_does_not_set_the_pace(dinov2):
    bundle, waits = load_bundle(dinov2).at_size(8), [0, 0, 0.6]
    bundle.encoder.register_forward_hook(lambda *_: time.sleep(waits.pop()))
    assert seconds_per_image(bundle, CPU) * inference_batch_size(8, CPU) < 0.6


def test_other_weights_sizes_or_precisions_have_other_features(data, dinov2):
    bundle, other, folder = load_bundle(dinov2), load_bundle(dinov2), data / "test"
    other.encoder.norm.bias.data += 1
    found = [
        read(bundle, folder),
        read(other, folder),
        read(bundle.at_size(16), folder),
        read(bundle, folder, select_hardware("cpu", "bfloat16")),
    ]
    assert len({features.numpy().tobytes() for features in found}) == 4


@pytest.mark.parametrize("fault", ["damaged", "no room", "not a folder"])
def test_a_cache_that_fails_costs_only_time(fault, data, dinov2, tmp_path, monkeypatch):
    bundle = load_bundle(dinov2)
    expected = read(bundle, data / "test")
    if fault == "damaged":
        next(iter(collections())).write_text("no database" * 100)
    elif fault == "no room":
        fewlabel.cache(clear=True)
        monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "0")
    else:
        monkeypatch.setenv("FEWLABEL_CACHE", str(data / "labels.csv"))
    assert torch.equal(read(bundle, data / "test"), expected)
    assert fault != "no room" or not collections()
