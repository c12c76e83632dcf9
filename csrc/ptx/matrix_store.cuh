// Stores tensor-core fragments to shared memory.
#pragma once

#include "ptx/async.cuh"
#include "ptx/mma.cuh"

namespace turbo_fattn {

// Undoes a transposed `load_matrices`. `row_offset(matrix, row)` is where a row of 16 bytes goes.
template <class RowOffset>
DEVICE void store_transposed_matrices(const FragmentA& a, RowOffset row_offset) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                   shared_address(row_offset(lane_index() / 8, lane_index() % 8))),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
#else
  UNROLL for (int matrix = 0; matrix < 4; ++matrix) {
    shared_at<uint32_t>(row_offset(matrix, fragment_g()))[fragment_t()] = transpose(a[matrix]);
  }
#endif
}

}  // namespace turbo_fattn
