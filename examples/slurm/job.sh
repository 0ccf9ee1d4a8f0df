#!/bin/bash
# Runs a PyTorch program on Braid, with the profiler on:
#   sbatch examples/slurm/job.sh examples/pytorch/all_reduce.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail

# Where the tarball was unpacked, on a file system that every node has.
prefix=${PREFIX:-/opt/braid}

export NCCL_NET=Braid
export NCCL_NET_PLUGIN=$prefix/lib/libnccl-net-braid.so
export NCCL_RMA_PLUGIN=$prefix/lib/libnccl-rma-braid.so
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Without --propagate=NONE, ranks inherit the login node's limit on locked memory, which RDMA soon exceeds.
exec "$prefix/bin/braid" record --dir "braid-records/$SLURM_JOB_ID" -- \
    srun --propagate=NONE --kill-on-bad-exit \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:29500" \
    "$@"
