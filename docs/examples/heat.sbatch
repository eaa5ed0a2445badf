#!/bin/bash
#SBATCH --ntasks=32
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue

# On pre-emption this script gets the signal too, and must stay until the ranks have saved.
trap : TERM

srun python -m mpi4py heat.py "${STORE:-heat.pages}" "${STEPS:-10000000}" || exit

# A job that stopped early without an error goes back in the queue.
[ -e heat.done ] || scontrol requeue "$SLURM_JOB_ID"
