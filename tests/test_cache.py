"""The cache's limit and command, and streaming what does not fit in it."""

import os
import shutil
import signal

import numpy as np
import pytest

import fewlabel
from fewlabel.data.cache.decoded import decode_once
from fewlabel.data.cache.stream import StreamedImages
from fewlabel.data.images.decode import decode_whole
from fewlabel.data.scan import scan
from fewlabel.errors import TrainingError
from fewlabel.index.training_images import training_images
from fewlabel.options.learning import DryRunOptions
from fewlabel.pipeline.inputs import read_inputs
from fewlabel.runtime.cache import cache_folder, collections, filling
from fewlabel.storage.plan import TuningPlan


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWLABEL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def damaged(data, tmp_path):
    folder = shutil.copytree(data / "train", tmp_path / "damaged")
    (folder / "down" / "down03.png").write_text("no image")
    return folder


def pretrain(images, out):
    result = fewlabel.pretrain(images, out, steps=8, init=None, image_size=16, device="cpu")
    return (out / "model.safetensors").read_bytes(), [entry.path for entry in result.skipped]


def test_the_oldest_collections_make_room_and_an_outsize_one_drops_none(data, monkeypatch):
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "10kB")
    for age, side in enumerate((8, 9, 10)):
        decode_once(scan(data / "test"), side=side, skipped={})
        os.utime(next(iter(collections())), (age, age))
    assert decode_once(scan(data / "test"), side=20, skipped={}) is None
    assert list(collections().values()) == [18 * 3 * side**2 for side in (10, 9)]


def test_the_command_shows_the_cache_and_clears_only_what_is_ours(cli, data, monkeypatch):
    decode_once(scan(data / "test"), side=8, skipped={})
    for name in ("scan.rgb", "notes.json"):
        (cache_folder() / name).write_text("mine")
    for name, digit in (("abandoned", "0"), ("in-use", "1")):
        file = cache_folder() / f".fewlabel-partial-{name}" / f"{digit * 32}.rgb"
        file.parent.mkdir()
        file.touch()
    shown = cli("cache", "--json").json
    assert (shown["collections"], shown["bytes"], shown["limit_bytes"]) == (1, 18 * 3 * 64, 2e10)
    with filling(file):
        assert str(cache_folder()) in cli("cache", "--clear").out
    left = sorted(path.name for path in cache_folder().iterdir())
    assert left == [".fewlabel-partial-in-use", "notes.json", "scan.rgb"]
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "plenty")
    assert cli("cache").status == 2


def test_clearing_spares_a_decoding_under_way(data, monkeypatch):
    def decode(path, **options):
        fewlabel.cache(clear=True)
        return decode_whole(path, **options)

    monkeypatch.setattr("fewlabel.data.cache.decoded.decode_whole", decode)
    assert len(decode_once(scan(data / "test"), side=8, skipped={})) == 18


@pytest.mark.usefixtures("narrow")
def test_streaming_trains_the_same_weights_and_stores_nothing(data, tmp_path, monkeypatch):
    cached = pretrain(data / "train", tmp_path / "cached")
    fewlabel.cache(clear=True)
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "0")
    assert pretrain(data / "train", tmp_path / "streamed") == cached
    assert not collections()


@pytest.mark.parametrize(("first", "then"), [("0", "1GB"), ("1GB", "0")])
@pytest.mark.usefixtures("narrow")
def test_a_resume_is_exact_when_the_room_changes(
    first, then, signal_at, damaged, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", first)
    whole = pretrain(damaged, tmp_path / "whole")
    signal_at(6, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        pretrain(damaged, tmp_path / "broken")
    fewlabel.cache(clear=True)
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", then)
    assert pretrain(damaged, tmp_path / "broken") == whole
    assert whole[1] == ["down/down03.png"]


def test_a_streamed_evaluation_gives_no_image_anothers_label(damaged, data, dinov2, monkeypatch):
    options = {"protocol": "linear", "learning_rate": 0.1, "epochs": 5}
    cached = fewlabel.evaluate(dinov2, damaged, data / "test", **options)
    fewlabel.cache(clear=True)
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "0")
    assert fewlabel.evaluate(dinov2, damaged, data / "test", **options) == cached


def test_a_process_with_no_cache_reads_the_same_pixels(damaged, monkeypatch):
    inputs, rows = read_inputs(DryRunOptions(damaged)), np.array([46, 0, 35])
    plan = TuningPlan(image_size=16, cached_side=16, image_count=48, batch_size=8, steps=1)
    cached, listed = training_images(inputs.images, {}, plan, inputs.bands, None, uses_labels=False)
    fewlabel.cache(clear=True)
    monkeypatch.setenv("FEWLABEL_CACHE_LIMIT", "0")
    streamed, _ = training_images(inputs.images, {}, plan, inputs.bands, listed, uses_labels=False)
    assert isinstance(streamed, StreamedImages) and not isinstance(cached, StreamedImages)
    np.testing.assert_equal(streamed.read(rows), cached.read(rows))


def test_a_disk_that_is_gone_stops_the_stream(tmp_path):
    images = StreamedImages({"a.png": tmp_path / "a.png"}, 8, np.zeros(1))
    with pytest.raises(TrainingError, match="in a row cannot be read"):
        images.read(np.array([0]))
