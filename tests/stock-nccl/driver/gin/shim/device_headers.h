// NCCL's GIN device API, from the wheel's unmodified headers, for one CPU thread and the proxy backend.
#pragma once
#include <cuda.h>
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <cassert>
#include <cstring>
#include <cuda/atomic>

using std::max, std::min;
static const uint3 threadIdx{}, blockIdx{};
static const dim3 blockDim, gridDim;

template <class T>
T __ldg(const T* from) {
  return *from;
}

// A descriptor's words may reach the CPU in any order, so the upper half goes first.
inline void __stwt(uint4* to, uint4 value) {
  uint64_t halves[2];
  memcpy(halves, &value, sizeof halves);
  __atomic_store_n((uint64_t*)to + 1, halves[1], __ATOMIC_RELEASE);
  __atomic_store_n((uint64_t*)to, halves[0], __ATOMIC_RELEASE);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __activemask() { return 1; }
inline void __syncwarp(unsigned = 1) {}
inline void __syncthreads() {}
inline long long clock64() { return __builtin_ia32_rdtsc(); }

// Named by the headers, and never reached.
unsigned __fns(unsigned, unsigned, int);
void __barrier_sync_count(unsigned, unsigned);

// Defined only now, so that it switches on NCCL's device code and not CUDA's.
#define __CUDACC__ 1
#include <nccl_device/impl/core__funcs.h>
#include <nccl_device/impl/gin__funcs.h>
#include <nccl_device/impl/gin_barrier__funcs.h>

// Before 2.30.5 every signal is strong, and a barrier has no fence.
#define HAS_WEAK_SIGNALS_AND_FENCES (NCCL_VERSION_CODE >= 23005)

#if !HAS_WEAK_SIGNALS_AND_FENCES
using ncclGin_StrongSignalInc = ncclGin_SignalInc;
using ncclGin_StrongSignalAdd = ncclGin_SignalAdd;
using ncclGin_StrongVASignalInc = ncclGin_VASignalInc;
using ncclGin_StrongVASignalAdd = ncclGin_VASignalAdd;
using ncclGin_WeakSignalInc = ncclGin_SignalInc;
using ncclGin_WeakSignalAdd = ncclGin_SignalAdd;
using ncclGin_WeakVASignalInc = ncclGin_VASignalInc;
using ncclGin_WeakVASignalAdd = ncclGin_VASignalAdd;
using ncclGin_WeakCounterInc = ncclGin_CounterInc;
#endif
