// Copies rows between plain formats and any strides, each times its token's scale. A row has `gridDim.y`
// blocks.
#include "cross_entropy/params.h"
#include "kv/plain.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

DEVICE char* row_of_block(const RowRange& range) {
  int index = range.first + blockIdx.x;
  const int head = take_coordinate(index, range.heads), token = take_coordinate(index, range.tokens);
  return row_at(range.tensor, index, token, head);
}

// Unlike `store_plain`, it takes a row of any length.
DEVICE void store_quad(const RowTensor& tensor, char* row, int first, const Quad& values) {
  char* address = row + int64_t{first} * value_bytes(tensor.format);
  const uint4 bits = narrow_quad(values, tensor.format);
  if (tensor.aligned_quads) return store_aligned(address, tensor.format, bits);
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  const int bytes = min(tensor.dim - first, 4) * value_bytes(tensor.format);
  UNROLL for (int half = 0; half < 8; ++half) {
    if (2 * half < bytes) store_halfword(address + 2 * half, words[half / 2] >> 16 * (half % 2));
  }
}

__global__ void scale_rows(const __grid_constant__ ScaleRowsParams params) {
  const RowTensor &source = params.source.tensor, &destination = params.destination.tensor;
  const char* from = source.data ? row_of_block(params.source) : nullptr;
  char* to = row_of_block(params.destination);
  await_previous_kernel();
  allow_next_kernel();
  float scale = params.states ? params.states[blockIdx.x].scale : 1;
  // A token without a gradient gives zeros, whatever its row holds.
  if (scale == 0) from = nullptr;
  if (params.totals) scale /= params.totals->common_scale;

  const int step = 4 * blockDim.x * gridDim.y;
  for (int first = 4 * (blockIdx.y * blockDim.x + threadIdx.x); first < destination.dim; first += step) {
    Quad values = {};
    if (from) {
      PlainBits<4> bits;
      bits.load(source, from + int64_t{first} * value_bytes(source.format), first);
      bits.widen(values, source.format);
      UNROLL for (float& value : values) value *= scale;
    }
    store_quad(destination, to, first, values);
  }
}

}  // namespace turbo_fattn

const void* turbo_fattn_scale_rows_kernel() { return reinterpret_cast<const void*>(turbo_fattn::scale_rows); }
