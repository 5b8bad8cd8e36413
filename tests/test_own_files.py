"""A command replaces only what it wrote, and leaves nothing of a killed one behind."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fewlabel
from fewlabel.runtime import files


@pytest.fixture(scope="module")
def fitted(data, dinov2, tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    shutil.copytree(data / "test", root / "images")
    shutil.copytree(dinov2, root / "hub")
    (root / "labels.csv").write_text("path,label\nacross/across00.png,CON\ndown/down00.png,nul.x\n")
    places = (root / name for name in ("images", "labels.csv", "run"))
    fewlabel.fit(*places, init=dinov2, steps=0, image_size=16, report=False)
    return root


@pytest.fixture(autouse=True)
def here(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path / "here"))


def links(folder="sorted"):
    return {p.as_posix(): p.readlink() for p in Path(folder).rglob("*") if p.is_symlink()}


@pytest.mark.parametrize(
    "command",
    [
        "suggest run images --labels labels.csv --out ./images/../labels.csv",
        "suggest run images --labels labels.csv --out second-name.csv",
        "suggest run images --labels images --out images/metadata.csv",
        "predict run images --out run/model.safetensors",
        "predict run images --out run/run.json",
        "predict run images --out images/down/down01.png",
        "embed hub images --out hub/config.json",
        "embed run/model.safetensors images --out run/model.json",
        "search run images images/down/down00.png --out images/down/down00.png",
        "search run images images/down/down00.png --out images/down/down01.png",
        "search run linked images/down/down00.png --out images/down/down01.png",
        "report run --images images --out images/down/down01.png",
        "report run --out run/model.json",
        "export run --out run/model.safetensors",
        "export hub --format timm --out hub",
        "export hub/model.safetensors --format transformers --out hub",
    ],
)
def test_overwrite_spares_the_commands_own_input(command, cli):
    os.link("labels.csv", "second-name.csv")
    shutil.copy("labels.csv", "images/metadata.csv")
    Path("linked").mkdir()
    Path("linked/a.png").symlink_to(Path("images/down/down01.png").resolve())
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    outcome = cli(*command.split(), "--overwrite")
    assert outcome.status == 2 and "would replace" in outcome.err
    assert {path: path.read_bytes() for path in before} == before


def test_overwrite_still_replaces_an_output_among_the_inputs():
    for out in ("images/predictions.csv", "run/predictions.csv", "run/all.bin"):
        Path(out).write_text("old")
        fewlabel.predict("run", "images", out, overwrite=True)
        assert Path(out).read_text().startswith("path,label")


@pytest.mark.parametrize("mark", ["as written", "empty, as at 2fb3449"])
def test_sorting_again_keeps_the_users_links(mark, capsys):
    fewlabel.predict("run", "images", sort_into="sorted")
    if mark != "as written":
        first = min(Path(name).lstat().st_mtime_ns for name in links())
        Path("sorted/.fewlabel-sorted").write_text("")
        os.utime("sorted/.fewlabel-sorted", ns=(first, first))
    time.sleep(0.3)
    Path("sorted/_CON/across_across00.png").rename("sorted/_nul.x/across_across00.png")
    Path("sorted/_CON/Thumbs.db").touch()
    Path("sorted/_CON/mine.png").symlink_to(Path("images/down/down01.png").resolve())
    Path("sorted/elsewhere").symlink_to(Path("hub").resolve())
    Path("sorted/empty").mkdir()
    own = ("mine.png", "elsewhere", "across00.png")
    mine = {name: to for name, to in links().items() if name.endswith(own)}
    fewlabel.predict("run", "images", sort_into="sorted", min_confidence=1, overwrite=True)
    assert {name: to for name, to in links().items() if "_unsure" not in name} == mine
    assert len(links()) == 21 and Path("sorted/empty").is_dir()
    assert "Keeping the links" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["sorted", "sorted/_CON"])
def test_a_table_in_the_way_of_the_links_is_refused(out):
    with pytest.raises(fewlabel.InputError, match=r"\.csv"):
        fewlabel.predict("run", "images", out, sort_into="sorted")


def test_a_listed_image_is_spared_whatever_its_name():
    shutil.copy("images/down/down00.png", "plain")
    with pytest.raises(fewlabel.InputError, match="one of the images"):
        fewlabel.predict("run", ["plain"], "plain", overwrite=True)


def test_no_class_folder_is_named_as_a_windows_device():
    fewlabel.predict("run", "images", sort_into="sorted")
    assert {Path(name).parent.name for name in links()} - {"_unfamiliar"} == {"_CON", "_nul.x"}


def test_an_interrupted_sort_runs_again_with_its_table_inside(cli, monkeypatch):
    command = ("predict", "run", "images", "--sort-into", "sorted", "--out", "sorted/all.csv")
    plain = Path.symlink_to

    def interrupted(link, target):
        if len(links()) == 5:
            raise KeyboardInterrupt
        plain(link, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "symlink_to", interrupted)
        assert cli(*command).status == 1
    assert cli(*command).status == 0 and len(links()) == 18
    assert cli(*command).status == 2
    assert cli(*command, "--overwrite").status == 0 and len(links()) == 18
    assert len(Path("sorted/all.csv").read_text().splitlines()) == 19


def test_a_drive_without_links_is_refused_before_the_work(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    with pytest.raises(fewlabel.InputError, match="Links cannot be made"):
        fewlabel.predict("run", "images", sort_into="sorted")
    assert not Path("sorted").exists()


def test_the_next_write_removes_what_a_killed_one_left_and_no_more():
    script = (
        "import os, pathlib, fewlabel.runtime.files as files\n"
        "with files.atomic(pathlib.Path('a.csv')): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", script], check=False)
    (killed,) = Path().glob(f"{files.SCRATCH}*")
    old, recent = (Path(f"{files.SCRATCH}{name}") for name in ("old", "of-another-machine"))
    old.mkdir(), recent.mkdir(), os.utime(old, (1e9, 1e9))
    with files.atomic(Path("b.csv")) as under_way:
        fewlabel.predict("run", "images", "c.csv")
        assert under_way.exists() and not killed.exists()
    assert [*Path().glob(f"{files.SCRATCH}*")] == [recent]


@pytest.mark.parametrize("cache", ["a file", "a/folder/in/a file"])
def test_a_cache_that_cannot_be_written_loses_no_search(cache, monkeypatch):
    Path(cache.split("/")[0]).write_text("")
    monkeypatch.setenv("FEWLABEL_CACHE", str(Path(cache).absolute()))
    assert fewlabel.search("run", "images", "images/down/down03.png").paths[0] == "down/down03.png"
