"""Collections that are not a folder of files: shards, Parquet files, arrays and Datasets."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from samples import CLASSES

import fewlabel
from fewlabel.data.columns import Columns
from fewlabel.data.labels.labelled import read_class_folders
from fewlabel.data.scan import scan
from fewlabel.runtime.cache import clear, collections

pytestmark = pytest.mark.usefixtures("five_folds")


@pytest.fixture(scope="module")
def files(data):
    return sorted((data / "test").glob("*/*.png"))


@pytest.fixture(scope="module")
def model(dinov2):
    return fewlabel.load(dinov2, precision="float32")


@pytest.fixture(scope="module")
def expected(model, data):
    return model.embed(data / "test").embeddings


def write_shard(path, files, mode="w"):
    with tarfile.open(path, mode) as tar:
        for file in files:
            tar.add(file, f"./{file.name}")
            tar.add(file, f"__MACOSX/._{file.name}")
            entry = tarfile.TarInfo(f"./{file.stem}.cls")
            entry.size = len(file.parent.name) + 1
            tar.addfile(entry, io.BytesIO(f"{file.parent.name}\n".encode()))


def write_parquet(path, files, *, named=True):
    images = [{"bytes": f.read_bytes(), "path": f.name if named else None} for f in files]
    features = {"label": {"names": CLASSES, "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    table = pa.table(
        {"label": [CLASSES.index(f.parent.name) for f in files], "image": images},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, path, row_group_size=4)


WRITERS = {
    "tar": write_shard,
    "tar.gz": lambda path, files: write_shard(path, files, "w:gz"),
    "parquet": write_parquet,
    "unnamed.parquet": lambda path, files: write_parquet(path, files, named=False),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_shards_give_the_same_images_and_labels(kind, files, model, expected, dinov2, tmp_path):
    shards = tmp_path / "shards"
    shards.mkdir()
    for number in range(2):
        WRITERS[kind](shards / f"{number}.{kind}", files[9 * number : 9 * number + 9])
    labelled = read_class_folders(shards)
    assert list(labelled.labels.values()) == [file.parent.name for file in files]
    clear()  # a copy that is gone is made again
    assert next(iter(labelled.images.values())).read() == files[0].read_bytes()
    np.testing.assert_allclose(model.embed(shards).embeddings, expected, atol=1e-5)
    result = fewlabel.fit(shards, shards / f"0.{kind}", tmp_path / "run", steps=2, init=dinov2)
    assert (result.images, result.counts) == (18, {"across": 6, "checks": 3})


def test_an_archive_beside_its_files_is_left_out(files, tmp_path, capsys):
    write_shard(tmp_path / "all.tar", files)
    (tmp_path / "a.png").write_bytes(files[0].read_bytes())
    assert list(scan(tmp_path)) == ["a.png"]
    assert "Leaving out 'all.tar'" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
def test_a_shard_that_was_cut_short_is_refused(kind, files, tmp_path):
    path = tmp_path / f"a.{kind}"
    WRITERS[kind](path, files)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(fewlabel.InputError, match="damaged or incomplete"):
        scan(path)


def test_an_archive_that_swells_is_refused(tmp_path):
    entry = tarfile.TarInfo("a.png")
    entry.size = 5 << 30
    (tmp_path / "a.tar").write_bytes(entry.tobuf() + bytes(1024))
    with pytest.raises(fewlabel.InputError, match="GiB"):
        scan(tmp_path / "a.tar")


class Pairs(torch.utils.data.Dataset):
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return torch.from_numpy(self.array[index]).permute(2, 0, 1), 0


def test_images_in_memory_give_the_same_features(files, model, expected, tmp_path):
    pictures = [Image.open(file) for file in files]
    array = np.stack(pictures)
    np.save(tmp_path / "all.npy", array)
    rows = [{"label": 0, "image": picture} for picture in pictures]
    planar = torch.from_numpy(array).permute(0, 3, 1, 2)
    for images in (array, planar, pictures, files, rows, Pairs(array), tmp_path / "all.npy"):
        np.testing.assert_allclose(model.embed(images).embeddings, expected, atol=1e-5)
    for one in (array[0], planar[0], pictures[0], files[0]):
        np.testing.assert_allclose(model.embed(one).embeddings, expected[:1], atol=1e-5)


def test_fitting_on_an_array(files, dinov2, tmp_path):
    array = np.stack([Image.open(file) for file in files]) / 255
    labels = [number // 6 if number % 6 < 3 else (-1, None)[number % 2] for number in range(18)]
    before = collections()
    result = fewlabel.fit(array, labels, tmp_path, steps=2, init=dinov2)
    assert result.counts == {"0": 3, "1": 3, "2": 3}
    assert {file.suffix for file in collections().keys() - before} == {".index"}  # and no pixels
    assert fewlabel.predict(tmp_path, array).paths == [str(number) for number in range(18)]
    with pytest.raises(fewlabel.InputError, match="other data"):
        fewlabel.fit(1 - array, labels, tmp_path, steps=2, init=dinov2)
    with pytest.raises(fewlabel.InputError, match="each of the 18 images"):
        fewlabel.fit(array, labels[:5], tmp_path, steps=2, init=dinov2)
    with pytest.raises(fewlabel.InputError, match="reached by number"):
        fewlabel.predict(tmp_path, iter(array))


def test_labels_in_shards_are_matched_with_care(files, tmp_path):
    dotted = [tmp_path / label / f"scan.{number}.png" for number, label in enumerate("ab")]
    for path in dotted:
        path.parent.mkdir()
        path.write_bytes(files[0].read_bytes())
    write_shard(tmp_path / "a.tar", dotted)
    assert read_class_folders(tmp_path / "a.tar").labels == {"scan.0.png": "a", "scan.1.png": "b"}
    columns = {
        "image": [files[0].read_bytes()] * 2,
        "Label": [3, -1],
        "coarse": ["x", "y"],
        "all": [[1], []],
    }
    pq.write_table(pa.table(columns), table := tmp_path / "a.parquet")
    assert read_class_folders(table).labels == {"000000": "3"}
    assert read_class_folders(table, Columns(label="coarse")).counts() == {"x": 1, "y": 1}
    with pytest.raises(fewlabel.InputError, match="one class for each image"):
        read_class_folders(table, Columns(label="all"))
