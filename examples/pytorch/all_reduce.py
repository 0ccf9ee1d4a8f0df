"""A checked all-reduce through Braid.

    torchrun --nproc-per-node=gpu all_reduce.py

Ranks on one node use NVLink or shared memory, so Braid carries data only between nodes.
"""

import os

import torch
import torch.distributed as dist


def main() -> None:
    # The Slurm and Kubernetes examples switch Braid on themselves, without the wheel.
    if os.environ.get("NCCL_NET") != "Braid":
        import braid_nccl

        braid_nccl.enable()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    values = torch.full((1 << 24,), rank + 1, dtype=torch.int32, device=device)
    dist.all_reduce(values)
    if not bool((values == ranks * (ranks + 1) // 2).all()):
        raise SystemExit(f"rank {rank} has a wrong sum")
    if rank == 0:
        print(f"{ranks} ranks summed {values.numel():,} values")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
