// Append, encode, decode and the rotations: load a run of 128 values, rotate it, store it.
#include "kv/encode.cuh"
#include "ptx/async.cuh"

namespace turbo_fattn {

template <Format kFormat>
DEVICE void load_quantised(Share& x, const RowTensor& source, const char* row, int first) {
  const LaneCentroids<kFormat> centroids;
  // Lanes past the row's end decode its start, since they must join the shuffles. Nothing stores those.
  const int start = kIsTurbo<kFormat> || first < source.dim ? first : 0;
  set_quads(x, [&](Quad& quad, int offset) { decode_quad<kFormat>(quad, row, start + offset, centroids); });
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
      PlainBits<kShare> bits;
      bits.load(source, row + first * value_bytes(source.format), first);
      bits.widen(x, source.format);
  }
}

// Returns the status bits.
DEVICE uint32_t encode_share(Share& x, char* run, int format, bool saturate) {
  switch (format) {
    case kQ8_0:
      return encode_ggml<kQ8_0>(x, run);
    case kQ4_0:
      return encode_ggml<kQ4_0>(x, run);
    case kTurbo2:
      return encode_turbo<kTurbo2>(x, run);
    case kTurbo3:
      return encode_turbo<kTurbo3>(x, run);
    case kTurbo4:
      return encode_turbo<kTurbo4>(x, run);
    default:
      return encode_plain(x, run, format, saturate);
  }
}

// The run's lanes take turns, so that their stores fill whole sectors. One batch covers a turbo4 block.
template <class Word>
DEVICE void copy_run(char* destination, const char* source, int bytes) {
  constexpr int kStep = kRunLanes * sizeof(Word), kBatch = 5;
  const int mine = threadIdx.x % kRunLanes * sizeof(Word);
#pragma unroll 1
  for (int first = mine; first < bytes; first += kBatch * kStep) {
    UNROLL for (int offset = first; offset < first + kBatch * kStep; offset += kStep) {
      if (offset < bytes)
        *reinterpret_cast<Word*>(destination + offset) = *reinterpret_cast<const Word*>(source + offset);
    }
  }
}

DEVICE int64_t destination_row(const WriteParams& params, int flat_token, int token) {
  if (!params.indices) return params.first_row + token;
  return params.index_bytes == 8 ? static_cast<const int64_t*>(params.indices)[flat_token]
                                 : static_cast<const int32_t*>(params.indices)[flat_token];
}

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
  const int64_t row = destination_row(params, flat_token, token);
  Share x;
  load_share(x, side.source, row_at(side.source, batch, token, head), first);
  if (side.gain != 1) {
    UNROLL for (int i = 0; i < kShare; ++i) {
      x[i] *= side.gain;
      // An infinite key could pass for a hidden one.
      if (fabsf(x[i]) > kLargestHalf) x[i] = NAN;
    }
  }
  if (side.rotation == kRotateForward) rotate(x);
  if (side.rotation == kRotateInverse) unrotate(x);

  __shared__ __align__(16) char encoded[kWriteRuns][kRun * sizeof(float) + 16];
  char* bytes = encoded[threadIdx.x / kRunLanes];
  uint32_t status = encode_share(x, bytes, side.destination.format, params.saturate);
  __syncwarp();
  if (run >= side.runs || row < 0) return;
  if (row < side.capacity) {
    const int offset = first / kRun * side.run_bytes, length = min(side.run_bytes, side.row_bytes - offset);
    char* destination = row_at(side.destination, batch, row, head) + offset;
    if (side.aligned_runs) {
      copy_run<uint4>(destination, bytes, length);
    } else {
      copy_run<uint16_t>(destination, bytes, length);
    }
  } else {
    status = kStatusRowOutOfRange;
  }
  if (status && params.status) atomicOr(params.status, status);
}

}  // namespace turbo_fattn

const void* turbo_fattn_write_kernel() { return reinterpret_cast<const void*>(turbo_fattn::write); }
