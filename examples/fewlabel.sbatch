#!/bin/bash
# Runs one fewlabel command on several nodes, for as many time slots as it takes:
#
#   sbatch examples/fewlabel.sbatch pretrain /data/train --recipe msn-vit-s16 --out runs/msn
#
# Activate the Python environment first. Options to sbatch replace the lines below.
#SBATCH --job-name=fewlabel
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# Five minutes before the time limit, this script gets USR1, and srun passes it to the tasks.
warned=false
trap 'warned=true; kill -USR1 "$step"' USR1

# In the background, since bash runs no trap while it waits for a foreground command.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" python -m fewlabel "$@" &
step=$!
wait "$step"
status=$?
if $warned; then
    wait "$step" # the signal cut the first wait short
    status=$?
    if ((status != 0)); then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
