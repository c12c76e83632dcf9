// Reductions over a thread block, in a fixed order.
#pragma once

#include "ptx/warp.cuh"

namespace turbo_fattn {

// Every thread must call it, and gets the result.
template <class T, class Combine>
DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[32];
  value = reduce_lanes<1, 32>(value, combine);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < warp_count(); ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

template <class T>
DEVICE T sum_block(T value) {
  return reduce_block(value, [](T a, T b) { return a + b; });
}

DEVICE float max_block(float value) {
  return reduce_block(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace turbo_fattn
