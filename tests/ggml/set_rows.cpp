// SET_ROWS nodes store the same rows through the adapter as on ggml's own CPU back end.
#include "host.h"

namespace {

constexpr size_t kContextBytes = 16 << 20;
constexpr int64_t kCapacity = 11, kRows = 4;

struct Case {
  ggml_type type = GGML_TYPE_Q8_0, index_type = GGML_TYPE_I64;
  int64_t width = 256, ne2 = 1, ne3 = 1, lists = 1, planes = 1;
  // The source and the indices are views that leave out this many rows.
  int64_t spare_rows = 0;
};

// Each list names its own distinct rows.
ggml_tensor* new_indices(ggml_context* context, const Case& c) {
  ggml_tensor* all = ggml_new_tensor_3d(context, c.index_type, kRows + c.spare_rows, c.lists, c.planes);
  for (int64_t i = 0; i < ggml_nelements(all); i++) {
    const int64_t row = (7 * (i % all->ne[0]) + i / all->ne[0]) % kCapacity;
    if (c.index_type == GGML_TYPE_I64) {
      static_cast<int64_t*>(all->data)[i] = row;
    } else {
      static_cast<int32_t*>(all->data)[i] = static_cast<int32_t>(row);
    }
  }
  return ggml_view_3d(context, all, kRows, c.lists, c.planes, all->nb[1], all->nb[2], 0);
}

ggml_tensor* new_node(ggml_context* context, const Case& c) {
  ggml_tensor* cache = random_tensor(context, c.type, c.width, kCapacity, c.ne2, c.ne3);
  ggml_tensor* all = random_tensor(context, GGML_TYPE_F32, c.width, kRows + c.spare_rows, c.ne2, c.ne3);
  ggml_tensor* source =
      ggml_view_4d(context, all, c.width, kRows, c.ne2, c.ne3, all->nb[1], all->nb[2], all->nb[3], 0);
  return ggml_set_rows(context, cache, source, new_indices(context, c));
}

// The same node, into a copy of the cache.
ggml_tensor* twin(ggml_context* context, const ggml_tensor* node) {
  ggml_tensor* cache = ggml_dup_tensor(context, node);
  memcpy(cache->data, node->data, ggml_nbytes(node));
  return ggml_set_rows(context, cache, node->src[0], node->src[1]);
}

int cases_run = 0;

void check_node(ggml_context* context, ggml_tensor* ours) {
  ggml_tensor* theirs = twin(context, ours);
  compute_with_adapter(ours);
  compute_with_ggml(context, theirs);
  if (ggml_is_quantized(ours->type)) {
    // ggml's vector encoders may round a rare value the other way from its reference ones.
    CHECK_CLOSE(load(ours).data(), load(theirs).data(), ggml_nelements(ours), 3e-4);
  } else {
    CHECK(memcmp(ours->data, theirs->data, ggml_nbytes(ours)) == 0);
  }
  cases_run++;
}

void served_nodes_match_ggml() {
  for (ggml_type type : served_types()) {
    for (ggml_type index_type : {GGML_TYPE_I32, GGML_TYPE_I64}) {
      const Case cases[] = {{type, index_type, 1024, 1, 1, 1, 1, 0},
                            {type, index_type, 256, 3, 2, 3, 2, 0},
                            {type, index_type, 256, 3, 2, 1, 1, 0},
                            {type, index_type, 128, 6, 6, 2, 3, 0},
                            {type, index_type, 128, 6, 4, 3, 2, 3}};
      for (const Case& c : cases) {
        const Context context(kContextBytes);
        check_node(context, new_node(context, c));
      }
    }
  }
}

// Hosts also use SET_ROWS to build masks.
void odd_rows_with_infinities_are_copied() {
  for (ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16}) {
    const Context context(kContextBytes);
    ggml_tensor* node = new_node(context, {type, GGML_TYPE_I64, 33});
    static_cast<float*>(node->src[0]->data)[5] = -INFINITY;
    check_node(context, node);
  }
}

void other_nodes_are_declined() {
  const Context context(kContextBytes);
  CHECK(is_declined(new_node(context, {GGML_TYPE_Q5_0}), "type"));
  CHECK(is_declined(new_node(context, {GGML_TYPE_F16, GGML_TYPE_I64, 1}), "single values"));
  CHECK(is_declined(new_node(context, {GGML_TYPE_F16, GGML_TYPE_I64, 32, 13, 5, 13}), "launches"));
  ggml_tensor* node = new_node(context, Case());
  node->src[1]->nb[0] *= 2;
  CHECK(is_declined(node, "indices are not adjacent"));
  node->op_params[0] = 64;
  CHECK(is_declined(node, "group size"));

  ggml_tensor* cache = random_tensor(context, GGML_TYPE_F32, 256, kCapacity, 1, 1);
  ggml_tensor* own_rows = ggml_view_2d(context, cache, 256, kRows, cache->nb[1], 0);
  CHECK(is_declined(ggml_set_rows(context, cache, own_rows, new_indices(context, Case())),
                    "part of the cache"));
  tfa_ggml_call call;
  CHECK(tfa_ggml_prepare(&call, new_node(context, Case()), TFA_DEVICE_GPU + 99) == TFA_NO_DEVICE);
}

void a_node_without_memory_can_be_asked_about() {
  const Context context(kContextBytes, true);
  ggml_tensor* cache = ggml_new_tensor_2d(context, GGML_TYPE_Q8_0, 256, kCapacity);
  ggml_tensor* source = ggml_new_tensor_2d(context, GGML_TYPE_F32, 256, kRows);
  ggml_tensor* node =
      ggml_set_rows(context, cache, source, ggml_new_tensor_1d(context, GGML_TYPE_I64, kRows));
  tfa_ggml_call call;
  CHECK(tfa_ggml_prepare(&call, node, TFA_DEVICE_CPU) == TFA_OK);
}

}  // namespace

int main() {
  served_nodes_match_ggml();
  odd_rows_with_infinities_are_copied();
  other_nodes_are_declined();
  a_node_without_memory_can_be_asked_about();
  printf("passed, with %d nodes served\n", cases_run);
}
