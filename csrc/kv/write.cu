// Append, the conversions and the rotations: load a run of 128 values, rotate it, store it.
#include "kv/bytes.cuh"
#include "kv/paging.cuh"
#include "kv/runs.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

// Whether a slab needs a key: it is within the sequence, and not before every query's window.
DEVICE bool is_needed(const WriteParams& params, int batch, int key) {
  const int end = read_length(params.sequences, batch) - params.sequences.earlier_keys;
  return key < end && end - key <= params.reach;
}

// A search needs more registers, so calls without one have an instance of their own.
template <bool kSearches>
__global__ void write(const __grid_constant__ WriteParams params) {
  const WriteSide& side = params.sides[blockIdx.y];
  const int run = blockIdx.x * kWriteRuns + threadIdx.x / kRunLanes;
  int index = min(run, side.runs - 1);
  const int first = take_coordinate(index, side.runs_per_row) * kRun + share_start();
  const int head = take_coordinate(index, side.heads);
  const int flat_token = index;
  const int token = take_coordinate(index, params.tokens), batch = index;

  await_previous_kernel();
  allow_next_kernel();
  const int64_t row = params.indices.data ? index_at(params.indices, flat_token) : params.first_row + token;
  const char* source = row_at(side.source, batch, token, head);
  if (params.sequences.lengths) {
    source = Pages{params.sequences, batch}.row(side.source, token, head);
    if (!__any_sync(kAllLanes, is_needed(params, batch, token))) return;
  }
  Share x;
  load_share(x, side.source, source, first);
  if (side.gain != 1) {
    UNROLL for (int i = 0; i < kShare; ++i) {
      x[i] *= side.gain;
      // An infinite key could pass for a hidden one.
      if (fabsf(x[i]) > kLargestHalf) x[i] = NAN;
    }
  }
  if (side.rotation == kRotateForward) rotate(x);
  if (side.rotation == kRotateInverse) unrotate(x), clear_from(x, side.destination.dim - first);

  __shared__ __align__(16) char encoded[kWriteRuns][kEncodedRunBytes];
  char* bytes = encoded[threadIdx.x / kRunLanes];
  uint32_t status =
      encode_share(x, bytes, side.destination.format, params.saturate, kSearches ? side.search : kSearchNone);
  __syncwarp();
  if (run >= side.runs || row < 0) return;
  if (row < side.capacity) {
    const int offset = first / kRun * side.run_bytes, length = min(side.run_bytes, side.row_bytes - offset);
    const RowTensor& rows = side.destination;
    const uint32_t entry = is_pool(rows) ? row >> __popc(rows.page_mask) : batch;
    copy_bytes<kRunLanes>(row_at(rows, entry, row & rows.page_mask, head) + offset, bytes, length,
                          side.aligned_runs);
  } else {
    status = kStatusRowOutOfRange;
  }
  if (status && params.status) atomicOr(params.status, status);
}

}  // namespace turbo_fattn

const void* turbo_fattn_write_kernel() { return reinterpret_cast<const void*>(turbo_fattn::write<false>); }
const void* turbo_fattn_searching_write_kernel() {
  return reinterpret_cast<const void*>(turbo_fattn::write<true>);
}
