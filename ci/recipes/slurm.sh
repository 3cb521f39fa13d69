#!/bin/bash
# From the project's folder, which the nodes share: BASE=origin/main sbatch --wait slurm.sh
# It exits with the gate's code. Whole cores and a whole GPU keep the timing steady.
#SBATCH --job-name=kernelgate
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00
#SBATCH --signal=B:TERM@30
#SBATCH --output=/dev/null

# With exec, the warning before the time limit reaches kernelgate, which then writes a partial report.
mkdir -p .kernelgate
exec kernelgate gate --base "${BASE:?name the base branch in BASE}" --workers "$SLURM_CPUS_PER_TASK" >.kernelgate/slurm.log 2>&1
