"""Runs that are killed, stopped, crowded or short of disk."""

import random
import resource
import shutil
import signal
import time

import pytest
from processes import ended, forked, wait_for

pytestmark = [pytest.mark.xdist_group("processes"), pytest.mark.usefixtures("narrow")]
STEPS = 40


def command(data, out, *more, steps=STEPS):
    words = ["pretrain", data / "train", "--out", out, "--init", "none", "--image-size", 16]
    return [*words, "--method", "nnclr", "--steps", steps, "--device", "cpu", "--json", *more]


def stored(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


def test_kills_at_random_moments_and_during_a_save_change_no_bit(cli, data, tmp_path):
    out, chance = tmp_path / "killed", random.Random(0)
    checkpoint = out / "checkpoint.safetensors"

    def saving():
        return checkpoint.exists() and any(out.glob(".*/checkpoint.safetensors"))

    for pause in (chance.uniform(0, 0.1), 0, chance.uniform(0, 0.1)):
        left_behind = set(out.glob(".fewlabel-partial-*"))
        with forked(command(data, out, "--save-every", "0.001s"), narrow=True) as (run,):
            wait_for(lambda old=left_behind: not any(p.exists() for p in old) and saving(), run)
            time.sleep(pause)
    assert 0 < cli(*command(data, out)).json["resumed_from_step"] < STEPS
    assert cli(*command(data, tmp_path / "whole")).status == 0
    assert stored(out) == stored(tmp_path / "whole")
    assert {path.name for path in out.iterdir()} == {
        *("model.json", "model.safetensors", "metrics.jsonl", "run.json")
    }


def test_a_second_process_is_refused_and_sigterm_saves_the_first(cli, data, tmp_path):
    words = command(data, tmp_path, "--save-every", "1h", steps=10**6)
    with forked(words, narrow=True) as (run,):
        log = tmp_path / "metrics.jsonl"
        wait_for(lambda: log.exists() and log.stat().st_size, run)
        second = cli(*words)
        assert second.status == 2 and "Another process" in second.err
        assert cli(*words).status == 2  # and the refusal has not freed the lock
        assert not (tmp_path / "checkpoint.safetensors").exists()
        run.send_signal(signal.SIGTERM)
        status, out, err = ended(run)
    assert (status, out) == (1, "") and "Saved after step" in err and "Traceback" not in err
    assert (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("step", [2, 5])
def test_a_signal_finishes_the_step_and_saves(sent, step, signal_at, cli, data, tmp_path):
    handler, words = signal.getsignal(sent), command(data, tmp_path, steps=6)
    signal_at(step, sent)
    stopped = cli(*words)
    assert stopped.status == 1 and "same command again" in stopped.err
    assert signal.getsignal(sent) == handler
    assert cli(*words).json["resumed_from_step"] == step + 1


def test_a_second_ctrl_c_does_not_wait(signal_at, cli, data, tmp_path):
    signal_at(2, signal.SIGINT, signal.SIGINT)
    assert cli(*command(data, tmp_path)).status == 1
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("room", [100, 100_000])  # too little for anything; for a checkpoint
def test_a_full_disk_leaves_the_last_checkpoint_whole(room, signal_at, cli, data, tmp_path):
    words = command(data, tmp_path, "--save-every", "0.000001s", steps=6)
    signal_at(2, signal.SIGTERM)
    cli(*words)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        full = cli(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert full.status == 1 and "Make room" in full.err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert cli(*words).json["resumed_from_step"] == 3


def test_weights_alone_start_a_run_but_do_not_resume_one(signal_at, cli, data, tmp_path):
    done, stopped, copied = tmp_path / "done", tmp_path / "stopped", tmp_path / "copied"
    cli(*command(data, done, steps=2))
    weights = done / "model.safetensors"
    warm = cli(*command(data, tmp_path / "warm", "--init", weights, steps=2))
    assert warm.json["resumed_from_step"] == 0

    signal_at(1, signal.SIGTERM)
    cli(*command(data, stopped))
    changed = cli(*command(data, stopped, "--set", "nnclr.temperature=0.5"))
    assert changed.status == 2 and "nnclr.temperature was not set and is now 0.5" in changed.err
    other = cli("pretrain", data / "test", *command(data, stopped)[2:])
    assert other.status == 2 and "the images differ" in other.err

    shutil.copy(weights, stopped / "checkpoint.safetensors")
    shutil.copytree(done, copied, ignore=shutil.ignore_patterns("run.json"))
    for out in (weights, stopped, copied):
        refused = cli(*command(data, out))
        assert refused.status == 2 and "eights alone" in refused.err and "--init" in refused.err
