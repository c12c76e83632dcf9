// Turns a warp's partial result into output, or leaves it in the workspace for the merge kernel.
#pragma once

#include <type_traits>

#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// `result` covers every key. This lane's values start at `first`, and go to `quad`.
DEVICE void write_output(const AttentionParams& params, int head, char* quad, int first, Partial result) {
  float total = result.softmax.sum, factor = 1;
  if (params.sinks) {
    const float sink = params.sinks[head] * kLog2E;
    factor = result.softmax.raise_to(sink);
    total = result.softmax.sum + result.softmax.weight(sink);
  }
  if (params.unrotate_output) unrotate(result.values);
  factor = total == 0 ? 0 : __fdividef(factor, total);
  // Adding zero clears the sign that the rotation gives a zero.
  UNROLL for (float& value : result.values) value = fmaf(value, factor, 0);
  store_plain(params.out, quad, first, result.values);
}

// The state of one run of a split's partial result. Its stored values count in `unit`s.
struct alignas(16) StoredState {
  Softmax softmax;
  float unit = 0;
};

// The workspace is indexed by [column][run][split]. The paths that work in f16 store f16 values.
template <Format kStored>
struct RunPartials {
  using Values = std::conditional_t<kStored == kF32, uint4, uint2>;

  StoredState* states;
  // This lane's values in the first split. Those of the next are 32 further on.
  Values* values;

  DEVICE RunPartials(const AttentionParams& params, const Column& column, int run, int split) {
    const int flat_column =
        (column.batch * params.kv_heads.value + column.kv_head) * params.columns.value + column.index;
    const size_t entry =
        size_t{uint32_t(flat_column * params.value_runs + run)} * params.splits.value + split;
    states = static_cast<StoredState*>(params.partial_states) + entry;
    values = static_cast<Values*>(params.partial_values) + (32 * entry + lane_index());
  }
};

// `result` covers one run of a column's values over the keys of one split.
template <Format kStored>
DEVICE void write_result(const AttentionParams& params, const Column& column, int run, int split,
                         const Partial& result) {
  const Quad& x = result.values;
  if (params.splits.value == 1) {
    const QueryRow row = column.row(params);
    const int first = run * kRun + 4 * lane_index();
    return write_output(params, row.head, row.in(params.out, first), first, result);
  }
  const RunPartials<kStored> partials(params, column, run, split);
  float unit = 1;
  if constexpr (kStored == kF32) {
    *reinterpret_cast<float4*>(partials.values) = as_float4(x);
  } else {
    const HalfRange range(max_lanes<1, 32>(largest_magnitude_bits(x)));
    *partials.values = {to_half_pair(x[0] * range.gain, x[1] * range.gain),
                        to_half_pair(x[2] * range.gain, x[3] * range.gain)};
    unit = range.unit;
  }
  if (lane_index() == 0) {
    *reinterpret_cast<float4*>(partials.states) = {result.softmax.reference, result.softmax.sum, unit, 0};
  }
}

}  // namespace turbo_fattn
