// Turns a warp's partial result into output, or leaves it in the workspace for the merge kernel.
#pragma once

#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "kv/rotation.cuh"

namespace turbo_fattn {

// `result` covers every key, and this lane's values start at `first`.
DEVICE void write_output(const AttentionParams& params, const QueryRow& row, int first, Partial result) {
  float total = result.softmax.sum, factor = 1;
  if (params.sinks) {
    const float sink = params.sinks[row.head] * kLog2E;
    factor = result.softmax.raise_to(sink);
    total = result.softmax.sum + result.softmax.weight(sink);
  }
  if (params.unrotate_output) unrotate(result.values);
  factor = __fdividef(factor, total);
  // Adding zero clears the sign that the rotation gives a zero.
  UNROLL for (float& value : result.values) value = total == 0 ? 0 : fmaf(value, factor, 0);
  store_plain(params.out, row_at(params.out, row.batch, row.query, row.head), first, result.values);
}

// Where the splits of one query row are in the workspace.
class RowPartials {
 public:
  DEVICE RowPartials(const AttentionParams& params, const QueryRow& row) : dim_(params.partial_dim) {
    const int index = (row.batch * params.queries.value + row.query) * params.q_heads.value + row.head;
    const int64_t first_split = int64_t{index} * params.splits.value;
    states_ = reinterpret_cast<Softmax*>(params.partial_states) + first_split;
    values_ = params.partial_values + first_split * dim_;
  }

  DEVICE Softmax& state(int split) const { return states_[split]; }
  DEVICE float4& values(int split, int first) const {
    return *reinterpret_cast<float4*>(values_ + (split * dim_ + first));
  }

 private:
  int dim_;
  Softmax* states_;
  float* values_;
};

// `result` covers the keys of one split.
DEVICE void write_result(const AttentionParams& params, const QueryRow& row, int split, int first,
                         const Partial& result) {
  if (params.splits.value == 1) return write_output(params, row, first, result);
  const RowPartials partials(params, row);
  if (first == 0) partials.state(split) = result.softmax;
  if (first < params.partial_dim) partials.values(split, first) = as_float4(result.values);
}

}  // namespace turbo_fattn
