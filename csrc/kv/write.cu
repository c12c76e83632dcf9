// Append, encode, decode and the rotations: load a run of 128 values, rotate it, store it.
#include "kv/encode.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

template <class Load>
DEVICE void load_quads(Share& x, Load load) {
  UNROLL for (int first = 0; first < kShare; first += 4) {
    Quad quad;
    load(quad, first);
    UNROLL for (int i = 0; i < 4; ++i) x[first + i] = quad[i];
  }
}

template <Format kFormat>
DEVICE void load_quantised(Share& x, const RowTensor& source, const char* row, int first) {
  const LaneCentroids<kFormat> centroids;
  // Lanes past the row's end decode its start, since they must join the shuffles. Nothing stores those.
  const int start = kIsTurbo<kFormat> || first < source.dim ? first : 0;
  load_quads(x, [&](Quad& quad, int offset) { decode_quad<kFormat>(quad, row, start + offset, centroids); });
}

DEVICE void load_share(Share& x, const RowTensor& source, const char* row, int first) {
  switch (source.format) {
    case kQ8_0:
      return load_quantised<kQ8_0>(x, source, row, first);
    case kQ4_0:
      return load_quantised<kQ4_0>(x, source, row, first);
    case kTurbo2:
      return load_quantised<kTurbo2>(x, source, row, first);
    case kTurbo3:
      return load_quantised<kTurbo3>(x, source, row, first);
    case kTurbo4:
      return load_quantised<kTurbo4>(x, source, row, first);
    default:
      uint4 bits[kShare / 4];
      UNROLL for (int quad = 0; quad < kShare / 4; ++quad) {
        bits[quad] = load_plain_bits(source, row, first + 4 * quad);
      }
      load_quads(x, [&](Quad& quad, int offset) { widen_plain(quad, source.format, bits[offset / 4]); });
  }
}

// Returns the status bits.
DEVICE uint32_t store_share(Share& x, const RowTensor& destination, const ShareTarget& target,
                            bool saturate) {
  const ShareTarget unpadded = {target.row, target.first, target.live && target.first < destination.dim};
  switch (destination.format) {
    case kQ8_0:
      return encode_ggml<kQ8_0>(x, unpadded);
    case kQ4_0:
      return encode_ggml<kQ4_0>(x, unpadded);
    case kTurbo2:
      return encode_turbo<kTurbo2>(x, target);
    case kTurbo3:
      return encode_turbo<kTurbo3>(x, target);
    case kTurbo4:
      return encode_turbo<kTurbo4>(x, target);
    default:
      return encode_plain(x, unpadded, destination, saturate);
  }
}

DEVICE int64_t destination_row(const WriteParams& params, int flat_token, int token) {
  if (!params.indices) return params.first_row + token;
  return params.index_bytes == 8 ? static_cast<const int64_t*>(params.indices)[flat_token]
                                 : static_cast<const int32_t*>(params.indices)[flat_token];
}

__global__ void write(const __grid_constant__ WriteParams params) {
  const WriteSide& side = params.sides[blockIdx.y];
  const int run = blockIdx.x * (blockDim.x / kRunLanes) + threadIdx.x / kRunLanes;
  int index = min(run, side.runs - 1);
  const int first = take_coordinate(index, side.runs_per_row) * kRun + threadIdx.x % kRunLanes * kShare;
  const int head = take_coordinate(index, side.heads);
  const int flat_token = index;
  const int token = take_coordinate(index, params.tokens), batch = index;

  allow_next_kernel();
  await_previous_kernel();
  const int64_t row = destination_row(params, flat_token, token);
  Share x;
  load_share(x, side.source, row_at(side.source, batch, token, head), first);
  if (side.rotation == kRotateForward) rotate(x);
  if (side.rotation == kRotateInverse) unrotate(x);

  const bool live = run < side.runs && row >= 0 && row < side.capacity;
  const ShareTarget target = {row_at(side.destination, batch, live ? row : 0, head), first, live};
  uint32_t status = store_share(x, side.destination, target, params.saturate);
  if (row >= side.capacity) status = kStatusRowOutOfRange;
  if (status && params.status) atomicOr(params.status, status);
}

}  // namespace turbo_fattn

const void* turbo_fattn_write_kernel() { return reinterpret_cast<const void*>(turbo_fattn::write); }
