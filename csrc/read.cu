// Reads two arrays once and does nothing else: the physical limit that benchmarks compare with.
#include "abi.h"
#include "ptx/warp.cuh"

namespace turbo_fattn {

__device__ uint32_t read_sink;

__global__ void read(const ReadParams params) {
  const uint4* words = static_cast<const uint4*>(blockIdx.y ? params.words[1] : params.words[0]);
  const size_t count = blockIdx.y ? params.counts[1] : params.counts[0];
  const size_t stride = size_t{gridDim.x} * blockDim.x;
  constexpr int kInFlight = 4;
  uint32_t digest = 0;
  for (size_t first = blockIdx.x * blockDim.x + threadIdx.x; first < count; first += kInFlight * stride) {
    uint4 loaded[kInFlight] = {};
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride < count) loaded[i] = __ldcs(words + first + i * stride);
    }
    UNROLL for (const uint4& word : loaded) digest ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  // Seldom true, and enough to keep the compiler from dropping the loads.
  if (digest == 0x9e3779b9) read_sink = digest;
}

}  // namespace turbo_fattn

const void* turbo_fattn_read_kernel() { return reinterpret_cast<const void*>(turbo_fattn::read); }
