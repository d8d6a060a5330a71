#!/bin/bash
# A trainer with a rank on each GPU of a Slurm allocation. This has never run under Slurm.
#
#   sbatch [--nodes N] research/configs/train.sbatch CONFIG [FLAGS OF grail train]
#
# Submit it with grail's environment active, and with GRAIL_STATE_DIR and GRAIL_CACHE_DIR on a
# file system that all hosts share. The same command resumes. To queue the next job behind this
# one, add --dependency singleton.
#
#SBATCH --job-name grail-train
#SBATCH --nodes 4
#SBATCH --ntasks-per-node 1
#SBATCH --gpus-per-node 8
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --time 24:00:00
set -euo pipefail

config=${1:?give a config file, such as research/configs/qwen3_32b_4_hosts.toml}
: "${GRAIL_STATE_DIR:?set it to a folder that all hosts share}"
: "${GRAIL_CACHE_DIR:?set it to a folder that all hosts share}"
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# torchrun kills its ranks 30 s after a signal, which is too soon for a large save. So the trainer
# gets a deadline, 5 minutes before the job's end.
seconds=$((SLURM_JOB_END_TIME - $(date +%s) - 300))

exec srun --kill-on-bad-exit torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "${hosts%%$'\n'*}:${MASTER_PORT:-29500}" \
  -m grail train --config "$config" --must-save-by "${seconds}s" "${@:2}"
