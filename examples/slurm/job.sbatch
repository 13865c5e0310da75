#!/bin/bash
# Submit this from its own folder, with trainbus's Python on the PATH: sbatch job.sbatch
#SBATCH --ntasks=2
#SBATCH --time=00:30:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the end, SLURM sends SIGUSR1 to the tasks. They save, and requeue the job.
srun python train.py "$@"
