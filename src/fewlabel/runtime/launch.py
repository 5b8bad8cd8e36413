"""This process's place among those that torchrun or SLURM's srun started."""

import math
import os
from dataclasses import dataclass

from fewlabel.errors import InputError
from fewlabel.runtime.progress import say

_FIRST_PORT, _PORTS = 20_000, 12_000  # below those that Linux hands out


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1  # processes on this machine


def launch() -> Launch:
    given = os.environ
    if "RANK" in given and "WORLD_SIZE" in given:  # torchrun, which srun may have started
        local = int(given.get("LOCAL_RANK", 0)), int(given.get("LOCAL_WORLD_SIZE", 1))
        return Launch(int(given["RANK"]), int(given["WORLD_SIZE"]), *local)
    # Not SLURM_NTASKS, which a batch script also has when it starts no task at all.
    # Under `srun --pty bash` only the first task has the shell, and the others run nothing.
    if "SLURM_STEP_NUM_TASKS" in given and not ("SLURM_PTY_PORT" in given and os.isatty(0)):
        size = int(given["SLURM_STEP_NUM_TASKS"])
        local_size = math.ceil(size / int(given["SLURM_STEP_NUM_NODES"]))
        return Launch(int(given["SLURM_PROCID"]), size, int(given["SLURM_LOCALID"]), local_size)
    return Launch()


def set_rendezvous_address() -> None:
    """Set the address at which the processes find each other, where the launcher has not."""
    given = os.environ
    if "SLURM_STEP_NUM_TASKS" in given:
        step = 16 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])
        given.setdefault("MASTER_PORT", str(_FIRST_PORT + step % _PORTS))
        if given["SLURM_STEP_NUM_NODES"] == "1":
            given.setdefault("MASTER_ADDR", "127.0.0.1")
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in given]:
        raise InputError(
            f"The processes cannot find each other without {missing[0]}. Start them with torchrun, "
            "or before srun: export MASTER_ADDR=$(scontrol show hostnames | head -n 1)"
        )
    if not launch().rank:
        alone = "" if "RANK" in given else " To run alone, unset SLURM_STEP_NUM_TASKS."
        place = f"{given['MASTER_ADDR']}:{given['MASTER_PORT']}"
        say(f"Waiting for {launch().size} processes at {place}.{alone}")
