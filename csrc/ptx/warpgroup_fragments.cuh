// Hopper's asynchronous products with the left operand in registers, in each of their forms.
#pragma once

#include "ptx/warpgroup.cuh"

namespace turbo_fattn {

// c = a b', or c += that, for kColumns rows b. If kTransposed, it is a b for kColumns values of 16 rows b.
template <class Product, int kColumns, bool kTransposed>
DEVICE void multiply_fragment(FragmentC* c, const FragmentA& a, uint64_t b, bool adds) {
#define FRAGMENT_PRODUCT(n, operands, adds) \
  PRODUCT(n, operands, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(adds), "n"(int{kTransposed}))
#define EITHER_PRODUCT(n, operands)   \
  if (adds) {                         \
    FRAGMENT_PRODUCT(n, operands, 1); \
  } else {                            \
    FRAGMENT_PRODUCT(n, operands, 0); \
  }
  if constexpr (kColumns == 64) {
    EITHER_PRODUCT(64, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38")
  } else {
    EITHER_PRODUCT(128, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70")
  }
#undef EITHER_PRODUCT
#undef FRAGMENT_PRODUCT
}

}  // namespace turbo_fattn
