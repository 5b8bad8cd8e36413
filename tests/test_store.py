"""The feature store: what it saves, and that it never answers for another image or encoder."""

import shutil
import time
from collections import Counter

import pytest
import torch

import fewlabel
from fewlabel.data.cache.folder import collections
from fewlabel.data.images.scan import scan
from fewlabel.features import store as store_module
from fewlabel.features.extract import embed_images, inference_batch_size, seconds_per_image
from fewlabel.features.store import FeatureStore
from fewlabel.labelling.session import open_session
from fewlabel.models.bundle import load_bundle
from fewlabel.options.labelling import LabelOptions
from fewlabel.runtime.hardware import select_hardware

pytestmark = pytest.mark.usefixtures("five_folds", "no_spare_time")
CPU = select_hardware("cpu", "float32")


@pytest.fixture(autouse=True)
def embedded(tmp_path, monkeypatch):
    """How often each image has been embedded, by encoder and size. The cache starts empty."""
    counts, extract = Counter(), store_module.extract

    def counting(bundle, images, *arguments, **options):
        for chunk in extract(bundle, images, *arguments, **options):
            weights = float(sum(weight.detach().sum() for weight in bundle.encoder.parameters()))
            counts.update((weights, bundle.image_size, images[name]) for name in chunk)
            yield chunk

    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store_module, "extract", counting)
    return counts


def read(bundle, folder, hardware=CPU, **options):
    return FeatureStore(hardware).read(bundle, scan(folder), **options).features


def test_after_label_no_command_embeds_an_image_twice(embedded, data, dinov2, tmp_path):
    images, labels = data / "train", shutil.copy(data / "labels.csv", tmp_path)
    with open_session(LabelOptions(dinov2, images, labels)) as session:
        deadline = time.monotonic() + 60
        while session.suggester.progress[0] < 48:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    after_label = set(embedded)
    assert len(after_label) == 48
    fewlabel.fit(images, labels, tmp_path / "frozen", init=dinov2, steps=0)
    fewlabel.search(dinov2, images, images / "down" / "down00.png")
    fewlabel.suggest(dinov2, images, labels=labels, n=3)
    fewlabel.inspect(images, model=dinov2)
    assert set(embedded) == after_label
    fewlabel.fit(images, labels, tmp_path / "run", init=dinov2)  # with other sizes, and heads
    fewlabel.search(tmp_path / "run", images, images / "down" / "down00.png")
    assert set(embedded.values()) == {1}


def test_encoders_that_take_turns_show_one_count(data, dinov2, monkeypatch, capsys):
    monkeypatch.setattr("fewlabel.runtime.progress.LOG_EVERY_SECONDS", 0)
    bundles = [load_bundle(dinov2).at_size(size) for size in (8, 16)]
    capsys.readouterr()
    FeatureStore(CPU).read_pooled(bundles, scan(data / "train"))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(",")[0] for line in lines] == ["Embedding: 32/48", "Embedding: 48/48"]


def test_a_slow_first_batch_does_not_set_the_pace(dinov2):
    bundle, waits = load_bundle(dinov2).at_size(8), [0, 0, 0.6]
    bundle.encoder.register_forward_hook(lambda *_: time.sleep(waits.pop()))
    assert seconds_per_image(bundle, CPU) * inference_batch_size(8, CPU) < 0.6


def test_one_pass_stores_the_output_and_every_layer(embedded, data, dinov2):
    bundle, folder = load_bundle(dinov2), data / "test"
    plain = embed_images(bundle, scan(folder), CPU, {}).features
    torch.testing.assert_close(read(bundle, folder), plain)
    pooled = FeatureStore(CPU).read_pooled([bundle], scan(folder)).features
    output, *layers = pooled.split(bundle.encoder.pooled_widths(bundle.image_size), dim=1)
    assert torch.equal(output, read(bundle, folder)) and len(layers) == 6
    assert not torch.equal(layers[1], layers[2]) and sum(embedded.values()) == 18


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
