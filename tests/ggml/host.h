// A small ggml host for the adapter's test and benchmark.
#ifndef HOST_H
#define HOST_H

#include <ggml-cpu.h>
#include <turbo_fattn_ggml.h>

#include <algorithm>
#include <vector>

#include "../c/harness.h"

// Owns the tensors that are made in it.
class Context {
 public:
  explicit Context(size_t bytes, bool without_memory = false)
      : context_(ggml_init({bytes, nullptr, without_memory})) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { ggml_free(context_); }
  operator ggml_context*() const { return context_; }

 private:
  ggml_context* context_;
};

// Stores values in a contiguous tensor with ggml's own encoder.
inline void store(ggml_tensor* tensor, const std::vector<float>& values) {
  ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, ggml_nrows(tensor), tensor->ne[0],
                      nullptr);
}

// The values of a contiguous tensor, by ggml's own decoder.
inline std::vector<float> load(const ggml_tensor* tensor) {
  std::vector<float> values(ggml_nelements(tensor));
  if (tensor->type == GGML_TYPE_F32) {
    memcpy(values.data(), tensor->data, ggml_nbytes(tensor));
  } else {
    ggml_get_type_traits(tensor->type)->to_float(tensor->data, values.data(), ggml_nelements(tensor));
  }
  return values;
}

inline ggml_tensor* random_tensor(ggml_context* context, ggml_type type, int64_t ne0, int64_t ne1 = 1,
                                  int64_t ne2 = 1, int64_t ne3 = 1) {
  ggml_tensor* tensor = ggml_new_tensor_4d(context, type, ne0, ne1, ne2, ne3);
  std::vector<float> values(ggml_nelements(tensor));
  fill_random(values.data(), values.size());
  store(tensor, values);
  return tensor;
}

// Swaps the token and head axes, as llama.cpp does between its cache and attention.
inline ggml_tensor* head_major(ggml_context* context, ggml_tensor* tensor) {
  return ggml_permute(context, tensor, 0, 2, 1, 3);
}

inline ggml_cgraph* graph_of(ggml_context* context, ggml_tensor* node) {
  ggml_cgraph* graph = ggml_new_graph_custom(context, 32, false);
  ggml_build_forward_expand(graph, node);
  return graph;
}

inline void compute_with_ggml(ggml_context* context, ggml_tensor* node) {
  CHECK(ggml_graph_compute_with_ctx(context, graph_of(context, node), 1) == GGML_STATUS_SUCCESS);
}

inline void compute_with_adapter(const ggml_tensor* node, std::vector<char>& scratch) {
  tfa_ggml_call call;
  int32_t status = tfa_ggml_prepare(&call, node, TFA_DEVICE_CPU);
  if (status == TFA_OK) {
    scratch.resize(call.scratch_bytes);
    status = tfa_ggml_run(&call, nullptr, scratch.data());
  }
  if (status != TFA_OK) fprintf(stderr, "the adapter says: %s\n", call.reason);
  CHECK_OK(status);
}

inline void compute_with_adapter(const ggml_tensor* node) {
  std::vector<char> scratch;
  compute_with_adapter(node, scratch);
}

inline bool is_declined(const ggml_tensor* node, const char* reason) {
  tfa_ggml_call call;
  return tfa_ggml_prepare(&call, node, TFA_DEVICE_CPU) == TFA_UNSUPPORTED && strstr(call.reason, reason);
}

// The host's types that the adapter serves. With a fork's ggml they include turbo.
inline std::vector<ggml_type> served_types() {
  std::vector<ggml_type> types;
  for (int number = 0; number < GGML_TYPE_COUNT; number++) {
    const auto type = static_cast<ggml_type>(number);
    if (tfa_ggml_format(type) != TFA_FORMAT_NONE) types.push_back(type);
  }
  for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    CHECK(std::count(types.begin(), types.end(), type) == 1);
  }
  return types;
}

#endif
