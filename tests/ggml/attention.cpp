// FLASH_ATTN_EXT nodes give the same values through the adapter as on ggml's own CPU back end.
#include "host.h"

namespace {

constexpr size_t kContextBytes = 32 << 20;

struct Case {
  ggml_type k_type = GGML_TYPE_F16, v_type = GGML_TYPE_F16;
  int64_t key_dim = 128, value_dim = 128, q_heads = 6, kv_heads = 2, queries = 3, keys = 113, streams = 2;
  int64_t mask_heads = 1, mask_streams = 2;
  float scale = 0.09f, max_bias = 0, softcap = 0;
  bool mask = true, sinks = false, v_is_view_of_k = false, token_major = true;
};

// Finite values and holes, a first query that sees no key, and llama.cpp's spare rows.
ggml_tensor* new_mask(ggml_context* context, const Case& c) {
  ggml_tensor* mask =
      random_tensor(context, GGML_TYPE_F16, c.keys, c.queries + 5, c.mask_heads, c.mask_streams);
  std::vector<float> values = load(mask);
  for (size_t i = 0; i < values.size(); i++) {
    if (values[i] > 1 || (c.queries > 1 && i < static_cast<size_t>(c.keys))) values[i] = -INFINITY;
  }
  store(mask, values);
  return mask;
}

ggml_tensor* expanded(ggml_context* context, const ggml_tensor* cache) {
  ggml_tensor* tensor = ggml_new_tensor(context, GGML_TYPE_F32, GGML_MAX_DIMS, cache->ne);
  store(tensor, load(cache));
  return tensor;
}

class Inputs {
 public:
  Inputs(ggml_context* context, const Case& c)
      : context_(context),
        case_(c),
        q_(view(rows(GGML_TYPE_F32, c.key_dim, c.queries, c.q_heads), c.key_dim, c.queries)),
        k_(rows(c.k_type, c.key_dim, c.keys + 15, c.kv_heads)),
        v_(c.v_is_view_of_k ? k_ : rows(c.v_type, c.value_dim, c.keys + 15, c.kv_heads)),
        mask_(c.mask ? new_mask(context, c) : nullptr),
        sinks_(c.sinks ? random_tensor(context, GGML_TYPE_F32, c.q_heads) : nullptr) {}

  ggml_tensor* node() const { return node_over(k_, v_); }
  ggml_tensor* node_over_f32() const { return node_over(expanded(context_, k_), expanded(context_, v_)); }

 private:
  ggml_tensor* rows(ggml_type type, int64_t dim, int64_t tokens, int64_t heads) const {
    return case_.token_major ? random_tensor(context_, type, dim, heads, tokens, case_.streams)
                             : random_tensor(context_, type, dim, tokens, heads, case_.streams);
  }

  ggml_tensor* view(ggml_tensor* t, int64_t dim, int64_t tokens) const {
    if (case_.token_major) t = head_major(context_, t);
    return ggml_view_4d(context_, t, dim, tokens, t->ne[2], t->ne[3], t->nb[1], t->nb[2], t->nb[3], 0);
  }

  ggml_tensor* node_over(ggml_tensor* k, ggml_tensor* v) const {
    const Case& c = case_;
    ggml_tensor* node =
        ggml_flash_attn_ext(context_, q_, view(k, c.key_dim, c.keys), view(v, c.value_dim, c.keys), mask_,
                            c.scale, c.max_bias, c.softcap);
    ggml_flash_attn_ext_add_sinks(node, sinks_);
    ggml_flash_attn_ext_set_prec(node, c.sinks ? GGML_PREC_F32 : GGML_PREC_DEFAULT);
    return node;
  }

  ggml_context* context_;
  Case case_;
  ggml_tensor *q_, *k_, *v_, *mask_, *sinks_;
};

int cases_run = 0;

template <class Change>
void check_case(Change change) {
  Case c;
  change(c);
  const Context context(kContextBytes);
  const Inputs inputs(context, c);
  ggml_tensor *ours = inputs.node(), *theirs = inputs.node(), *exact = inputs.node_over_f32();
  memset(ours->data, 0xFF, ggml_nbytes(ours));
  compute_with_adapter(ours);
  compute_with_ggml(context, theirs);
  compute_with_ggml(context, exact);
  // ggml rounds Q to K's precision and sums f16 values in f16, so it is close only over f32 caches.
  CHECK_CLOSE(load(ours).data(), load(exact).data(), ggml_nelements(ours), 1e-5);
  CHECK_CLOSE(load(ours).data(), load(theirs).data(), ggml_nelements(ours), 1e-2);
  cases_run++;
}

void served_nodes_match_ggml() {
  for (ggml_type k_type : served_types()) {
    for (ggml_type v_type : served_types())
      check_case([&](Case& c) { c.k_type = k_type, c.v_type = v_type; });
  }
  for (int64_t dim : {40, 64, 80, 96, 112, 256, 512})
    check_case([&](Case& c) { c.key_dim = c.value_dim = dim; });
  check_case([](Case& c) { c.key_dim = 192; });
  for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
    check_case(
        [&](Case& c) { c.k_type = type, c.key_dim = 576, c.value_dim = 512, c.v_is_view_of_k = true; });
  }
  check_case([](Case& c) { c.token_major = false; });
  check_case([](Case& c) { c.mask = false; });
  check_case([](Case& c) { c.mask_streams = 1; });
  check_case([](Case& c) { c.mask_heads = c.q_heads; });
  check_case([](Case& c) { c.max_bias = 8; });
  check_case([](Case& c) { c.softcap = 2; });
  check_case([](Case& c) { c.sinks = true; });
  check_case([](Case& c) { c.sinks = true, c.softcap = 2, c.max_bias = 8; });
  check_case([](Case& c) { c.scale = 0; });
  check_case([](Case& c) { c.queries = 75; });
  check_case([](Case& c) { c.queries = c.streams = c.mask_streams = c.kv_heads = 1, c.keys = 1024; });
}

template <class Change>
void check_declined(const char* reason, Change change) {
  Case c;
  change(c);
  const Context context(kContextBytes);
  CHECK(is_declined(Inputs(context, c).node(), reason));
}

// For nodes that ggml's constructors do not make today, but a fork's or a later version's may.
template <class Change>
void check_edit_declined(const char* reason, Change change) {
  const Context context(kContextBytes);
  ggml_tensor* node = Inputs(context, Case()).node();
  change(node);
  CHECK(is_declined(node, reason));
}

void other_nodes_are_declined() {
  check_declined("type", [](Case& c) { c.k_type = GGML_TYPE_Q5_1; });
  // It has the block and the size of q4_0.
  check_declined("type", [](Case& c) { c.v_type = GGML_TYPE_IQ4_NL; });
  check_declined("head size", [](Case& c) { c.key_dim = 100; });
  check_declined("head size", [](Case& c) { c.value_dim = 1024; });
  check_declined("repeats", [](Case& c) { c.mask_heads = 3; });
  check_declined("repeats", [](Case& c) { c.streams = 4; });
  check_declined("out of range", [](Case& c) { c.softcap = -1; });
  check_declined("out of range", [](Case& c) { c.scale = INFINITY; });
  check_edit_declined("operator", [](ggml_tensor* node) { node->op = GGML_OP_MUL_MAT; });
  check_edit_declined("precision", [](ggml_tensor* node) { node->op_params[3] = 3; });
  check_edit_declined("unknown parameter", [](ggml_tensor* node) { node->op_params[4] = 1; });
  check_edit_declined("unknown source", [](ggml_tensor* node) { node->src[5] = node->src[0]; });
  check_edit_declined("sinks", [](ggml_tensor* node) { node->src[4] = node->src[3]; });
  check_edit_declined("differ", [](ggml_tensor* node) { node->src[2]->ne[2] = 1; });
  check_edit_declined("adjacent", [](ggml_tensor* node) { node->src[2]->nb[0] *= 2; });
  check_edit_declined("smaller", [](ggml_tensor* node) { node->src[3]->ne[1] = 2; });
  check_edit_declined("one place", [](ggml_tensor* node) { std::fill_n(node->src[0]->nb + 1, 3, 0); });
  check_edit_declined("ALiBi", [](ggml_tensor* node) {
    node->src[3] = nullptr;
    node->op_params[1] = node->op_params[0];
  });
}

void a_node_without_memory_can_be_asked_about_but_not_run() {
  const Context context(kContextBytes, true);
  ggml_tensor* q = ggml_new_tensor_3d(context, GGML_TYPE_F32, 128, 1, 8);
  ggml_tensor* cache = ggml_new_tensor_3d(context, GGML_TYPE_Q8_0, 128, 1 << 20, 1);
  tfa_ggml_call call;
  CHECK_OK(tfa_ggml_prepare(&call, ggml_flash_attn_ext(context, q, cache, cache, nullptr, 1, 0, 0),
                            TFA_DEVICE_CPU));
  CHECK(tfa_ggml_run(&call, nullptr, nullptr) == TFA_INVALID &&
        strstr(call.reason, "q: the pointer is null"));
  CHECK(tfa_ggml_prepare(&call, q, TFA_DEVICE_CPU) == TFA_UNSUPPORTED);
  CHECK(tfa_ggml_run(&call, nullptr, nullptr) == TFA_INVALID && strstr(call.reason, "tfa_ggml_prepare"));
}

}  // namespace

int main() {
  served_nodes_match_ggml();
  other_nodes_are_declined();
  a_node_without_memory_can_be_asked_about_but_not_run();
  printf("passed, with %d nodes served\n", cases_run);
}
