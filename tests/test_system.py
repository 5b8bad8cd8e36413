"""Containers' limits, shells' quoting, and file systems without locks."""

import errno
import os
import shlex
import sys

import pytest
import torch
from filelock import Timeout

from fewlabel.runtime import files, system
from fewlabel.runtime.hardware import select_hardware

LIMITS = {
    "version 2, set on the job": (
        "0::/job/step",
        {
            "job/cpu.max": "150000 100000",
            "job/memory.max": "1000000",
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": "max",
        },
    ),
    "version 1, in a container": (
        "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "200000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ),
}


@pytest.mark.parametrize("case", LIMITS)
def test_a_control_groups_limits_are_kept(case, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(system, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    assert system.usable_cores() == 64
    own, limits = LIMITS[case]
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    threads = [64]
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    assert select_hardware("cpu").memory_bytes() == 1_000_000 and threads == [64, 2]


def test_a_command_is_quoted_for_the_systems_shell(monkeypatch):
    words = ["fit", "C:\\images", "C:\\my images\\", "R&D", "it's", 'a "b"', ""]
    monkeypatch.setattr(sys, "platform", "linux")
    assert shlex.split(system.shell_command(words)) == words
    monkeypatch.setattr(sys, "platform", "win32")
    expected = r'''fit C:\images "C:\my images\\" "R&D" "it's" "a ""b""" ""'''
    assert system.shell_command(words) == expected


def test_without_flock_a_live_lock_holds_and_a_dead_one_is_taken(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.3)
    lock = tmp_path / "lock"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        with files.holding(lock, wait=False):
            left_by_a_kill = lock.read_bytes()
            with pytest.raises(Timeout), files.holding(lock, wait=False):
                pass
    assert b"another-node" in left_by_a_kill
    lock.write_bytes(left_by_a_kill)
    with files.holding(lock, wait=False):
        assert lock.read_bytes() != left_by_a_kill
    assert not lock.exists()
