"""The shipped SLURM script, with stand-ins for srun and scontrol."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from processes import PATIENCE, wait_for

SCRIPT = Path(__file__).parent.parent / "examples" / "fewlabel.sbatch"
STAND_INS = {
    "scontrol": r'if [ "$1" = show ]; then printf "node3\nnode4\n"; else echo "$*" >> calls; fi',
    "srun": """
        trap 'sleep 0.2; echo saved >> calls; exit $STATUS' USR1
        echo "$MASTER_ADDR ${@: -1}" >> calls
        while [ -n "$LONG" ]; do sleep 0.01; done
        exit $STATUS
    """,
}


@pytest.mark.parametrize(
    ("warned", "status", "calls"),
    [(False, 0, []), (False, 2, []), (True, 1, ["saved", "requeue 7"]), (True, 0, ["saved"])],
)
def test_it_requeues_only_an_unfinished_run_that_it_stopped(warned, status, calls, tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    variables |= {"STATUS": str(status), "LONG": "yes" * warned}
    job = subprocess.Popen(["bash", SCRIPT, "--out", "my run"], cwd=tmp_path, env=variables)
    if warned:
        wait_for((tmp_path / "calls").exists, job)
        job.send_signal(signal.SIGUSR1)
    assert job.wait(PATIENCE) == status
    assert (tmp_path / "calls").read_text().splitlines() == ["node3 my run", *calls]
