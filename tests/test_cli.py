import io
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fewlabel
from fewlabel.cli.parsing import repeat_list_options
from fewlabel.options.values import parse_settings
from fewlabel.runtime import progress

pytestmark = pytest.mark.usefixtures("five_folds")
FIT = "fit {data}/train --labels {data}/labels.csv --out {tmp}/run --init {start}"
SCRATCH = "pretrain {data}/train --out {tmp}/run --init none --steps 1"
EVALUATE = "evaluate {start} --train {data}/train --test {data}/test"


@pytest.fixture
def command(cli, data, dinov2, tmp_path):
    return lambda line: cli(
        *(w.format(data=data, tmp=tmp_path, start=dinov2) for w in line.split())
    )


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("pretrain {tmp}/nowhere --out {tmp}/run", ["nowhere does not exist"]),
        ("pretrain {tmp}/empty --out {tmp}/run", ["no images"]),
        ("pretrain {tmp}/broken --out {tmp}/run --init none", ["None of the 1 images"]),
        (FIT + " --labels {tmp}/missing.csv", ["line 2", "'gone.png'", "relative"]),
        (FIT + " --labels {tmp}/single.csv", ["only one class", "two classes"]),
        (FIT + " --labels {tmp}/nowhere.csv", ["does not exist"]),
        (FIT + " --labels {data}/train/down", ["class folders"]),
        (FIT + " --labels {data}/train --test {data}/train", ["also in --labels"]),
        (FIT + " --test {tmp}/other", ["match none of the labels"]),
        (FIT + " --test {tmp}/broken", ["None of the 1 images"]),
        (FIT + " --init resnet18.a1", ["timm model with weights"]),
        (SCRATCH + " --set architecture=densenet121 image_size=16", ["cannot take", "larger"]),
        (FIT + " --bugdet 5m", ["--bugdet", "--budget"]),
        (FIT + " --budget 5", ["90s"]),
        (FIT + " --budget 5m --steps 9", ["only one"]),
        (FIT + " --steps -1", ["negative"]),
        (FIT + " --seed -1", ["--seed"]),
        (FIT + " --method best", ["'msn', 'nnclr'"]),
        (FIT + " --set msn.prototype=3", ["Did you mean 'msn.prototypes'"]),
        (FIT + " --set nnclr.queue_size=3", ["Did you mean 'msn-nn.queue_size'"]),
        (FIT + " --set msn.mask_ratio=2", ["msn.mask_ratio cannot be 2"]),
        (FIT + " --set msn.mask_ratio=1", ["leaves none"]),
        (FIT + " --set msn.random_views=0", ["anchor view"]),
        (FIT + " --set batch_size", ["batch_size=VALUE"]),
        (FIT + " --set architecture=resnet18", ["--init none"]),
        (FIT + " --recipe nope", ["'msn-adapt'"]),
        (FIT + " --recipe {data}/labels.csv", ["not valid TOML"]),
        (FIT + " --recipe msn-adapt --method nnclr", ["recipe is for 'msn'"]),
        (FIT + " --image-size 30", ["Use 28 or 32"]),
        (FIT + " --device tpu", ["'cpu'"]),
        (FIT + " --init nobody/nothing", ["Could not fetch", "local file", "--init none"]),
        (FIT + " --init {tmp}/empty", ["no finished model"]),
        (FIT + " --init {data}/labels.csv", ["Cannot read weights"]),
        (FIT + " --out {start}", ["would be overwritten"]),
        (FIT + " --out {data}/labels.csv", ["is a file"]),
        (FIT + " --out {data}/labels.csv/run", ["not a writable folder"]),
        (SCRATCH + " --set architecture=nope", ["Unknown architecture"]),
        (SCRATCH + " --method nnclr --set nnclr.queue_size=3", ["one batch"]),
        (SCRATCH + " --test {data}/test", ["needs --labels"]),
        (SCRATCH + " --method nnclr --set nnclr.top_k=17", ["nnclr.top_k=17", "16 entries"]),
        (SCRATCH + " --method nnclr --set nnclr.positive=view nnclr.top_k=2", ["uses none"]),
        (SCRATCH + " --method nnclr --set nnclr.top_k=2 nnclr.soft_temperature=1", ["Drop one"]),
        (SCRATCH + " --method nnclr --set nnclr.positive=oracle", ["Add --labels"]),
        (FIT + " --method nnclr --set nnclr.positive=oracle", ["trains on the labels"]),
        (SCRATCH + " --set msn.focal_views=1 msn.views_share=geometry", ["msn.focal_mode=block"]),
        (FIT + " --set msn.focal_views=1 msn.focal_size=6", ["msn.focal_size is 6", "4 or 8"]),
        (SCRATCH + " --method mae --set architecture=convnet", ["needs a plain ViT"]),
        (SCRATCH + " --method mae --set mae.mask_ratio=0", ["mae.mask_ratio"]),
        (SCRATCH + " --eval-every 5", ["needs --labels"]),
        (SCRATCH + " --recipe msn-vit-s16 --image-size 100 --dry-run", ["Use 96 or 112"]),
        ("pretrain {data}/train", ["--out", "--dry-run"]),
        (EVALUATE + " --percent 0", ["--percent"]),
        (EVALUATE + " --epochs 3", ["no use for --epochs"]),
        (EVALUATE + " --protocol transfer --shots 1", ["validation split"]),
        (EVALUATE + " --subset {tmp}/missing.csv", ["line 1", "is not an image"]),
        (EVALUATE + " --subset {tmp}/nowhere.txt", ["Cannot read"]),
        (EVALUATE + " --shots 17", ["--shots 16"]),
        (EVALUATE + " --shots 0", ["1 or more"]),
        (EVALUATE + " --protocol magic", ["'lowshot', 'knn'"]),
        ("predict {start} {data}/test --out {tmp}/out.csv", ["no classifier", "--steps 0"]),
        ("predict {tmp}/nowhere {data}/test --out {tmp}/out.csv", ["does not exist"]),
        ("embed {start} {data}/test --out {tmp}/single.csv", ["--overwrite"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(line, phrases, command, data, tmp_path):
    for folder in ("empty", "broken/down"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "broken" / "down" / "a.png").touch()
    (tmp_path / "other" / "cat").mkdir(parents=True)
    shutil.copy(data / "test" / "down" / "down00.png", tmp_path / "other" / "cat")
    (tmp_path / "missing.csv").write_text("path,label\ngone.png,a")
    (tmp_path / "single.csv").write_text("path,label\ndown/down00.png,a\ndown/down01.png,a")
    outcome = command(line + " --json")
    assert (outcome.status, outcome.out, outcome.err.count("Error:")) == (2, "", 1)
    assert all(phrase in outcome.err for phrase in phrases), outcome.err
    assert not (tmp_path / "run").exists()


def test_pretrain_json(command):
    result = command(SCRATCH + " --set batch_size=8 msn.prototypes=4 --json").json
    assert (result["steps"], result["images_seen"], result["resumed_from_step"]) == (1, 8, 0)
    assert result["loss"] > 0 and result["images_per_second"] > 0


def test_evaluate_json(command):
    usual = command(EVALUATE + " --json").json
    assert [(row["shots"], row["draws"]) for row in usual["results"]] == [(1, 10), (2, 10), (5, 10)]
    assert usual["results"][0]["std"] > 0
    two = command(EVALUATE + " --shots 2 5 --json").json["results"]
    assert two == usual["results"][1:]
    knn = command(EVALUATE + " --protocol knn --json").json
    assert (knn["protocol"], knn["results"][0]["shots"], knn["test_images"]) == ("knn", None, 18)


def test_lowshot_draws_again_around_unreadable_images(data, dinov2, tmp_path):
    train = shutil.copytree(data / "train", tmp_path / "train")
    (train / "down" / "broken.png").touch()
    result = fewlabel.evaluate(dinov2, train, data / "test", shots=16, draws=3)
    assert [entry.path for entry in result.skipped] == [f"{train}/down/broken.png"]
    assert result.results[0].std == 0  # every draw is the same sixteen


def test_embed_writes_arrays_without_pickle(command, data, dinov2, tmp_path):
    (tmp_path / "out.npz").touch()
    assert command("embed {start} {data}/test --out {tmp}/out.npz --overwrite").status == 0
    saved = np.load(tmp_path / "out.npz", allow_pickle=False)
    assert saved["paths"][0] == "across/across00.png" and saved["embeddings"].shape == (18, 32)
    assert (saved["embeddings"] == fewlabel.embed(dinov2, data / "test").embeddings).all()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fewlabel", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "pretrain" in done.stdout
    assert not imported & {"torch", "numpy", "pydantic", "sklearn", "PIL"}


def test_list_options():
    words = ["--shots=1", "2", "MODEL", "--set", "a=1", "b=2", "--out=x"]
    assert " ".join(repeat_list_options(words)) == (
        "--shots 1 --shots 2 MODEL --set a=1 --set b=2 --out=x"
    )
    words = ["--percent", "0.5", "10", "--subset", "a.txt", "b c.txt", "MODEL"]
    assert " ".join(repeat_list_options(words)) == (
        "--percent 0.5 --percent 10 --subset a.txt --subset b c.txt MODEL"
    )
    parsed = parse_settings(["a=1e-3", "b=[1, 2]", "c=vit-tiny/4", "d=none", "e=false"])
    assert parsed == {"a": 0.001, "b": [1, 2], "c": "vit-tiny/4", "d": None, "e": False}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0)
    with progress.track("Work") as update:
        update(1, 2, "loss 3")
    assert "1/2, 0 s left, loss 3" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == terminal
