// The 16 x 8 x 16 tensor-core product and the instructions that move its fragments.
//
// With g = lane / 4 and t = lane % 4, a lane holds:
//
//   A (16 x 16)  k = 2t, 2t+1   k = 2t+8, 2t+9      B (16 x 8)      n = g      C (16 x 8)  n = 2t   2t+1
//   row g            a[0]           a[2]            k = 2t, 2t+1     b[0]      row g        c[0]    c[1]
//   row g + 8        a[1]           a[3]            k = 2t+8, 2t+9   b[1]      row g + 8    c[2]    c[3]
#pragma once

#include "ptx/half.cuh"

namespace turbo_fattn {

using FragmentA = uint32_t[4];
using FragmentB = uint32_t[2];
using FragmentC = float[4];

DEVICE int fragment_g() { return lane_index() / 4; }
DEVICE int fragment_t() { return lane_index() % 4; }

struct HalfProduct {
  static DEVICE uint32_t pack(float low, float high) { return to_half_pair(low, high); }

  static DEVICE void accumulate(FragmentC& c, const FragmentA& a, const FragmentB& b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    UNROLL for (int k = 0; k < 2; ++k) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
    }
#endif
  }
};

// sm_75 has no such instruction, and the planner never sends it there.
struct BfloatProduct {
  static DEVICE uint32_t pack(float low, float high) { return to_bfloat_pair(low, high); }

  static DEVICE void accumulate(FragmentC& c, const FragmentA& a, const FragmentB& b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    __trap();
#endif
  }
};

// Transposes an 8 x 8 matrix of 16-bit values, which turns half of a packed C into half of a B.
DEVICE uint32_t transpose(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// Loads four 8 x 8 matrices from shared memory. Lane i gives row i % 8 of matrix i / 8.
template <bool kTransposed>
DEVICE void load_matrices(FragmentA& a, const char* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace turbo_fattn
