// Hopper's asynchronous products, which four warps issue together. Each warp holds 16 of the 64 rows, in the
// fragments of mma.cuh.
#pragma once

#include <type_traits>

#include "ptx/async.cuh"
#include "ptx/mma.cuh"

namespace turbo_fattn {

// Says where an operand is in shared memory: groups of 8 swizzled rows of 128 bytes, one after the other.
// `panel_bytes` leads to the next 64 values of the same rows.
class Operand {
 public:
  DEVICE Operand(int offset, int panel_bytes)
      : low_(panel_bytes / 16 << 16 | (shared_address(offset) & 0x3ffff) / 16) {}

  DEVICE uint64_t at(int bytes) const {
    constexpr uint64_t kSwizzled = 1ull << 62, kGroupStride = (1024ull / 16) << 32;
    return kSwizzled | kGroupStride | (low_ + bytes / 16);
  }

 private:
  uint32_t low_;
};

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers past the waits.
template <int kCount>
DEVICE void hold(FragmentC (&fragments)[kCount]) {
  UNROLL for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(fragments[i / 4][i % 4])::"memory");
}

template <int kCount>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// clang-format off
#define SUMS_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3)
#define SUMS_64 SUMS_32(0), SUMS_32(4)
#define SUMS_128 SUMS_64, SUMS_32(8), SUMS_32(12)
#define NAMES_64                                             \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"   \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_128 NAMES_64                                             \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"   \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT_OF(type, n, operands, ...)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n "}," \
               operands ";" : SUMS_##n : __VA_ARGS__)
#define PRODUCT(...)                                                                   \
  if constexpr (std::is_same_v<Product, BfloatProduct>) PRODUCT_OF("bf16", __VA_ARGS__); \
  else PRODUCT_OF("f16", __VA_ARGS__)
// clang-format on

// c = a b', or c += that, for kColumns rows b.
template <class Product, int kColumns, bool kAdds>
DEVICE void multiply_rows(FragmentC* c, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 64) {
    PRODUCT(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}));
  } else {
    PRODUCT(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}));
  }
}

// c += a b, for kColumns values of 16 rows b.
template <class Product, int kColumns>
DEVICE void add_weighted_rows(FragmentC* c, const FragmentA& a, uint64_t b) {
  if constexpr (kColumns == 64) {
    PRODUCT(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    PRODUCT(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

}  // namespace turbo_fattn
