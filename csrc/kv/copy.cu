// Copies rows as they are, for pages and for conversions within one format. A warp takes a piece of a row.
#include "kv/addressing.cuh"
#include "kv/bytes.cuh"
#include "ptx/async.cuh"
#include "spec.cuh"

namespace turbo_fattn {

__global__ void copy(const __grid_constant__ CopyParams params) {
  const CopySide& side = params.sides[blockIdx.y];
  int index = blockIdx.x * warp_count() + warp_index();
  const bool is_live = index < side.pieces;
  const int64_t first = int64_t{kCopyPieceBytes} * take_coordinate(index, side.row_pieces);
  const int head = take_coordinate(index, side.heads), token = take_coordinate(index, side.tokens);
  await_previous_kernel();
  allow_next_kernel();
  if (!is_live) return;

  int from = index, to = index;
  if (params.pairs) from = params.pairs[2 * int64_t{index}], to = params.pairs[2 * int64_t{index} + 1];
  if (min(from, to) < 0) return;
  if (max(from, to) >= params.pages) {
    if (params.status && lane_index() == 0) atomicOr(params.status, kStatusPageOutOfRange);
    return;
  }
  copy_bytes<32>(row_at(side.destination, to, token, head) + first,
                 row_at(side.source, from, token, head) + first,
                 min(side.row_bytes - first, int64_t{kCopyPieceBytes}), side.aligned_words);
}

}  // namespace turbo_fattn

const void* turbo_fattn_copy_kernel() { return reinterpret_cast<const void*>(turbo_fattn::copy); }
