// Dot products of 16 queries with f16 rows in global memory, to nearly f32's precision.
//
// The rows can share a large bias, which would magnify the rounding of Q. So each staged query is followed by
// what f16 left out of it.
#pragma once

#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "cache/length.cuh"
#include "ptx/mma.cuh"

namespace turbo_fattn {

// A block's columns, and their place in shared memory: a scale for each, then the rows.
struct QueryBlock {
  static constexpr int kRowsOffset = sizeof(float) * kCacheColumns, kStep = 32;
  static_assert(16 * kCacheColumns == 32 * kCacheWarps);

  const CacheAttendParams& params;
  int head, first_column, columns;

  DEVICE explicit QueryBlock(const CacheAttendParams& params) : params(params) {
    first_column = blockIdx.x;
    head = take_coordinate(first_column, params.attention.kv_heads);
    first_column *= kCacheColumns;
    columns = min(kCacheColumns, int(params.attention.columns.value) - first_column);
  }

  // Columns past the last repeat it.
  DEVICE int held(int column) const { return min(column, columns - 1); }
  DEVICE Column column(int index) const { return {0, head, first_column + held(index)}; }
  DEVICE QueryRow row(int index) const { return column(index).row(params.attention); }
  // From a dot product to a score.
  DEVICE float scale(int column) const { return shared_at<float>(0)[column]; }
  DEVICE uint4& eight(int column, int first, bool remainder) const {
    const int place = first / kStep * 2 * kStep + remainder * kStep + first % kStep;
    return *shared_at<uint4>(kRowsOffset + held(column) * params.query_pitch + 2 * place);
  }

  // Half a warp takes each row, and reads it twice: for its range, and then for its values. It synchronises
  // the block.
  DEVICE void stage() const {
    const RowTensor& q = params.attention.q;
    const int column = threadIdx.x / 16, start = threadIdx.x % 16 * 8;
    const char* address = row(column).in(q, 0);
    const auto load = [&](float (&x)[8], int first) {
      PlainBits<8> bits;
      bits.load(q, address + first * value_bytes(q.format), first);
      bits.widen(x, q.format);
    };
    float x[8], largest = 0;
#pragma unroll 1
    for (int first = start + (q.dim - 1) / kRun * kRun; first >= 0; first -= kRun) {
      load(x, first);
      largest = fmaxf(largest, largest_magnitude(x));
    }
    const HalfRange range(max_lanes<1, 16>(largest));
    if (start == 0) shared_at<float>(0)[column] = range.unit * params.attention.scale * kLog2E;
#pragma unroll 1
    for (int first = start; column < columns && first / kStep * kStep < q.dim; first += kRun) {
      if (first != start) load(x, first);
      uint32_t high[4], low[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float a = x[2 * i] * range.gain, b = x[2 * i + 1] * range.gain;
        high[i] = to_half_pair(a, b);
        low[i] = to_half_pair(a - from_half(high[i]), b - from_half(high[i] >> 16));
      }
      eight(column, first, false) = {high[0], high[1], high[2], high[3]};
      eight(column, first, true) = {low[0], low[1], low[2], low[3]};
    }
    __syncthreads();
  }
};

// A warp's products with kGroups groups of 8 rows, of which it loads kSteps times 32 values at once. A lane
// gives row g of each group, as an offset in bytes, and gets rows 2t and 2t + 1 of columns g and g + 8.
template <int kGroups, int kSteps>
struct RowDots {
  const RowTensor& tensor;
  const char* start;
  uint32_t rows[kGroups];
  FragmentC dots[kGroups] = {};
  uint4 words[kGroups][kSteps];

  DEVICE void load(int first) {
    UNROLL for (int i = 0; i < kGroups * kSteps; ++i) {
      const int value = first + i % kSteps * QueryBlock::kStep + 8 * fragment_t();
      words[i / kSteps][i % kSteps] =
          value < tensor.dim ? *reinterpret_cast<const uint4*>(start + rows[i / kSteps] + 2 * value)
                             : uint4{};
    }
  }

  // The first values must have been loaded.
  DEVICE void multiply(const QueryBlock& queries) {
#pragma unroll 1
    for (int first = 0; first < tensor.dim; first += kSteps * QueryBlock::kStep) {
      if (first > 0) load(first);
      UNROLL for (int step = 0; step < kSteps; ++step) {
        const int value = first + step * QueryBlock::kStep;
        if (value >= tensor.dim) break;
        UNROLL for (int remainder = 0; remainder < 2; ++remainder) {
          const uint4 top = queries.eight(fragment_g(), value + 8 * fragment_t(), remainder);
          const uint4 bottom = queries.eight(fragment_g() + 8, value + 8 * fragment_t(), remainder);
          UNROLL for (int group = 0; group < kGroups; ++group) {
            const uint4& row = words[group][step];
            HalfProduct::accumulate(dots[group], {top.x, bottom.x, top.y, bottom.y}, {row.x, row.y});
            HalfProduct::accumulate(dots[group], {top.z, bottom.z, top.w, bottom.w}, {row.z, row.w});
          }
        }
      }
    }
  }
};

}  // namespace turbo_fattn
