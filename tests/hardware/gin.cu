// The kernel of run.py's GIN cases: put to the next rank with a signal, and wait for the previous rank's.
#include <cuda_runtime.h>
#include <nccl.h>
#include <nccl_device.h>

static ncclDevComm device;
static uint64_t signalsDue;

__global__ void putAndWait(ncclDevComm device, ncclWindow_t source, ncclWindow_t target, size_t bytes, uint64_t due) {
  ncclGin gin(device, 0);
  const int next = (device.rank + 1) % device.nRanks;
  gin.put(ncclTeamWorld(device), next, target, 0, source, 0, bytes, ncclGin_StrongSignalInc{0});
  gin.waitSignal(ncclCoopThread(), 0, due);
  gin.flush(ncclCoopThread());
}

extern "C" int ginOpen(ncclComm_t comm) {
  ncclDevCommRequirements_t wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  wanted.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  wanted.ginContextCount = 1;
  wanted.ginSignalCount = 1;
  return ncclDevCommCreate(comm, &wanted, &device);
}

extern "C" int ginPut(ncclWindow_t source, ncclWindow_t target, size_t bytes, cudaStream_t stream) {
  putAndWait<<<1, 1, 0, stream>>>(device, source, target, bytes, ++signalsDue);
  return cudaGetLastError();
}

extern "C" int ginClose(ncclComm_t comm) {
  return ncclDevCommDestroy(comm, &device);
}
