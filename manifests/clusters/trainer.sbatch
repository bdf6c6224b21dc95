#!/bin/bash
# Runs `ovd-trainer ARGUMENTS` under torchrun. When pre-empted or out of time, it saves and is queued again:
#   sbatch --nodes 8 --gpus-per-node 8 manifests/clusters/trainer.sbatch train RECIPE --shards DIR
#SBATCH --job-name=ovd-trainer
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail

# An exclusive job is given all of a node's GPUs, so count those asked for: "4", "a100:4" or "a100:2,h100:2".
IFS=, read -ra requests <<<"${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}"
ranks=0
for request in "${requests[@]}"; do
    ranks=$((ranks + ${request##*:}))
done

srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 "${OVD_BIN:-.venv/bin}/torchrun" \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$((ranks > 0 ? ranks : 1))" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" \
    -m ovd_trainer "$@" &
training=$!

# Slurm itself requeues a pre-empted job; stay until the trainer, which gets the same SIGTERM, has saved.
trap 'wait "$training"; exit 143' TERM
# Before the time limit, ask for the same.
trap 'scancel --signal=TERM "$SLURM_JOB_ID.0"; wait "$training"; scontrol requeue "$SLURM_JOB_ID"' USR1
wait "$training"
