#!/bin/bash
# Runs `ovd-pipeline ARGUMENTS` on a Ray cluster made of the job's nodes:
#   sbatch --nodes 4 --gpus-per-node 8 manifests/clusters/pipeline.sbatch captions vg_dedup
#SBATCH --job-name=ovd-pipeline
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
bin=${OVD_BIN:-.venv/bin}

# A secret for this job alone. It reaches the nodes in their environment, never on a command line.
RAY_AUTH_TOKEN=$("$bin/python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

head=$SLURMD_NODENAME  # where this script runs
port=$((20000 + SLURM_JOB_ID % 10000))
start=(srun --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE")
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

"${start[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "$bin/ovd-pipeline" node --head --port="$port" &
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    "${start[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
        "$bin/ovd-pipeline" node --address="$head:$port" &
fi
"$bin/ovd-pipeline" "$@" --address "$head:$port" --nodes "$SLURM_JOB_NUM_NODES"
