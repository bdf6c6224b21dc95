#!/bin/bash
# Runs `ovd-pipeline ARGUMENTS` as independent parts, with no cluster. The last one completes the output:
#   sbatch --array 1-32 --gpus-per-node 1 manifests/clusters/array.sbatch captions vg_dedup
#SBATCH --job-name=ovd-part
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

part=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$SLURM_ARRAY_TASK_COUNT
"${OVD_BIN:-.venv/bin}/ovd-pipeline" "$@" --part "$part"
status=$?
exit $((status == 3 ? 0 : status))  # 3: this part is done, and others are not
