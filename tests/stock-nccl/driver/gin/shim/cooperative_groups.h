// NCCL's headers include this, and use nothing of it that device.cc reaches.
