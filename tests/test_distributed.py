"""Two real processes, against one."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
import typer
from processes import ended, forked, free_port, started, torchrun_variables, wait_for
from safetensors.torch import load_file
from torch.distributed.run import get_args_parser

import fewlabel
from fewlabel.cli.main import app
from fewlabel.runtime.hardware import select_hardware
from fewlabel.runtime.launch import Launch, launch
from fewlabel.runtime.passes import split
from fewlabel.runtime.process_group import ProcessGroup, using_group

pytestmark = pytest.mark.xdist_group("processes")
ON_CPU = {"precision": "float32", "device": "cpu"}


@pytest.fixture(scope="module")
def two(data, dinov2, tmp_path_factory):
    """What each process of one torchrun found, and its folder."""
    out = tmp_path_factory.mktemp("two")
    for path in sorted((data / "test").glob("*/*"))[1:12]:
        (out / "eleven" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, out / "eleven" / path.parent.name)
    (out / "eleven" / "across" / "broken.png").write_text("no image")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with started([*torchrun, "on_two_processes.py", data, out / "eleven", dinov2, out]) as (run,):
        status, _, err = ended(run)
    assert status == 0, err
    return *(json.loads((out / f"{rank}.json").read_text()) for rank in range(2)), out


def test_two_processes_match_one_in_loss_gradients_and_state(two):
    assert len(two[0]["steps"]) > 40
    for found in two[0]["steps"]:
        assert found["same_state"], found  # weights, support set and batch statistics, bit for bit
        assert found["losses"][0] == pytest.approx(found["losses"][1], rel=1e-5), found
        assert found["gradients"] < 1e-4 and found["buffers"] < 1e-4, found


def test_eleven_images_are_shared_and_give_eleven_rows(two, dinov2):
    first, second, out = two
    alone = fewlabel.embed(dinov2, out / "eleven", **ON_CPU)
    assert first["paths"] == second["paths"] == alone.paths and len(alone.paths) == 11
    # Six files each, and the first process tries the other's broken one again.
    assert (first["decoded"], second["decoded"], first["skipped"]) == (7, 6, 1)
    for rows in (np.load(out / "eleven.npz")["embeddings"], np.load(out / "returned-1.npy")):
        np.testing.assert_allclose(rows, alone.embeddings, atol=1e-5)
    assert first["fit"] == second["fit"] and first["fit"][0] > 0 and first["fit"][1] == 11


@pytest.mark.parametrize("protocol", ["knn", "linear", "partial"])
def test_a_shared_evaluation_gives_the_same_score(protocol, two, dinov2, data):
    alone = fewlabel.evaluate(dinov2, data / "train", data / "test", protocol=protocol, **ON_CPU)
    assert two[0][protocol] == two[1][protocol] == [18, alone.results[0].accuracy]


@pytest.mark.parametrize(("name", "steps"), [("frozen", 0), ("tuned", 4)])
@pytest.mark.usefixtures("narrow")
def test_a_shared_fit_learns_what_one_process_does(name, steps, two, dinov2, data, tmp_path):
    options = {"init": dinov2, "steps": steps, "report": False, **ON_CPU}
    fewlabel.fit(data / "train", data / "labels.csv", tmp_path, **options)
    alone, shared = (
        json.loads((run / "run.json").read_text()) for run in (tmp_path, two[2] / name)
    )
    if steps:
        assert shared["training"]["loss"] == pytest.approx(alone["training"]["loss"], rel=1e-3)
    else:  # the whitening is of every image's features and views, and the classifier of the graph
        weights = (load_file(run / "model.safetensors") for run in (tmp_path, two[2] / name))
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-3)
    assert shared["reading"] == alone["reading"]
    estimate = pytest.approx(alone["result"]["estimate"], abs=0.03 if steps else 1e-6)
    assert shared["result"]["estimate"] == estimate
    assert shared["result"]["votes"] == pytest.approx(alone["result"]["votes"], abs=0.01)


def test_both_processes_get_the_same_answers(two):
    for name in ("timed", "suggested", "similar"):
        assert two[0][name] and two[0][name] == two[1][name]


def test_every_process_hears_of_a_refusal(two):
    for found in two[:2]:
        assert "does not exist" in found["missing"] and "the same call" in found["different"]


def test_a_signal_to_a_helper_outside_training_stops_all(two):
    assert two[0]["stopped"] and two[1]["stopped"]


def test_a_process_that_cannot_see_the_images_is_named(two):
    assert "Process 1 cannot read" in two[0]["unmounted"] == two[1]["unmounted"]


def test_two_processes_are_refused_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("fewlabel.runtime.devices.cuda_fault", lambda name: None)
    monkeypatch.setattr(ProcessGroup, "gather", lambda self, value: [value] * self.size)
    with using_group(ProcessGroup(0, 2, gpu_count=1)):
        with pytest.raises(fewlabel.InputError, match="a GPU of its own"):
            select_hardware()
        assert select_hardware("cpu").device.type == "cpu"
    with using_group(ProcessGroup(0, 2, gpu_count=2)):
        assert select_hardware("auto", "float32").device.type == "cuda"


def pretrain(data, out, steps):
    words = ["pretrain", data / "train", "--out", out, "--init", "none", "--image-size", 16]
    return [*words, "--steps", steps, "--device", "cpu", "--precision", "float32", "--json"]


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_is_killed_the_other_ends_with_an_error(victim, data, tmp_path):
    words = [*pretrain(data, tmp_path, 10**6), "--save-every", "0.1s"]
    with forked(words, torchrun_variables(2), narrow=True) as processes:
        wait_for((tmp_path / "checkpoint.safetensors").exists, processes[0])
        processes[victim].kill()
        status, _, err = ended(processes[1 - victim])
    assert status == 1 and "Lost contact" in err and "Traceback" not in err, err


@pytest.mark.usefixtures("narrow")
def test_a_run_that_slurm_stops_on_two_processes_resumes_on_one(cli, data, tmp_path):
    """Only the second process gets the signal."""
    job = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1}
    job |= {"SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}
    tasks = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]
    # With a low rate, rounding does not grow into a visible difference.
    gentle = ["--set", "optimizer.name=sgd", "optimizer.learning_rate=0.001"]
    words = [*pretrain(data, tmp_path / "two", 30), *gentle]
    with forked([*words, "--save-every", "0.01s"], tasks, narrow=True) as processes:
        wait_for((tmp_path / "two" / "checkpoint.safetensors").exists, processes[0])
        processes[1].send_signal(signal.SIGUSR1)
        (status, _, err), other = map(ended, processes)
    assert status == 1 and "2 processes" in err and "Saved after step" in err, err
    assert other[:2] == (1, "") and "Error" not in other[2]
    assert 0 < cli(*words).json["resumed_from_step"] < 30
    assert cli(*pretrain(data, tmp_path / "one", 30), *gentle).status == 0
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=1e-2)


def test_a_batch_script_that_starts_no_task_is_one_process(monkeypatch):
    for name, value in {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert launch() == Launch()


@pytest.mark.parametrize(("terminal", "size"), [(True, 1), (False, 4)])
def test_an_interactive_shell_is_one_process_until_it_calls_srun(terminal, size, monkeypatch):
    step = {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 1, "PROCID": 0, "LOCALID": 0, "PTY_PORT": 4000}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr("os.isatty", lambda _: terminal)
    assert launch().size == size


def test_torchrun_passes_on_every_option():
    """It refuses any that abbreviates two of its own, as --log would."""
    commands = typer.main.get_command(app).commands.values()
    flags = [flag for c in commands for p in c.params for flag in p.opts if flag.startswith("--")]
    assert get_args_parser().parse_args(["-m", "fewlabel", *flags]).training_script_args == flags


@pytest.mark.parametrize("micro_batch", [None, 1, 4])
@pytest.mark.parametrize(("count", "size"), [(1, 2), (5, 2), (13, 3), (64, 8)])
def test_parts_cover_a_batch_once_in_the_same_number_of_turns(count, size, micro_batch):
    shares = [split(count, ProcessGroup(rank, size), micro_batch) for rank in range(size)]
    parts = [range(count)[part] for _, own in shares[: shares[0][0].size] for part in own]
    assert sorted(row for part in parts for row in part) == list(range(count))
    assert len({len(own) for _, own in shares}) == 1
    assert all(0 < len(part) <= max(2, micro_batch or count) for part in parts)
