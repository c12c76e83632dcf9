// The adapter, compiled as C, in a host with turbo types. Packaged ggml has none, so this program stands in
// for ggml's type table.
#include <turbo_fattn_ggml.h>

#include "../c/harness.h"

enum { KEYS = 50, HEADS = 2, DIM = 128 };
// Numbers that mean other types in ggml itself.
enum { F32 = GGML_TYPE_F32, I64 = GGML_TYPE_I64, TURBO2 = 8, TURBO3 = 2, TURBO4 = 11 };

static struct {
  const char* name;
  int64_t block;
  size_t bytes;
} types[GGML_TYPE_COUNT] = {[F32] = {"f32", 1, 4},
                            [I64] = {"i64", 1, 8},
                            [TURBO2] = {"turbo2", 128, 34},
                            [TURBO3] = {"turbo3", 128, 50},
                            [TURBO4] = {"turbo4", 128, 66}};

const char* ggml_type_name(enum ggml_type type) { return types[type].name; }
int64_t ggml_blck_size(enum ggml_type type) { return types[type].block; }
size_t ggml_type_size(enum ggml_type type) { return types[type].bytes; }
size_t ggml_nbytes(const struct ggml_tensor* tensor) { return tensor->nb[3]; }

// A contiguous tensor of one stream.
static struct ggml_tensor tensor_at(void* data, int type, int64_t ne0, int64_t ne1, int64_t ne2) {
  const size_t row = (size_t)(ne0 / types[type].block) * types[type].bytes;
  return (struct ggml_tensor){.type = (enum ggml_type)type,
                              .ne = {ne0, ne1, ne2, 1},
                              .nb = {types[type].bytes, row, row * ne1, row * ne1 * ne2},
                              .data = data};
}

// Token-major rows, as attention views them.
static struct ggml_tensor head_major(tfa_tensor rows, int type) {
  struct ggml_tensor tensor = tensor_at(rows.data, type, DIM, rows.shape[1], HEADS);
  tensor.nb[2] = tensor.nb[1];
  tensor.nb[1] *= HEADS;
  return tensor;
}

static void compute(const struct ggml_tensor* node) {
  tfa_ggml_call call;
  CHECK_OK(tfa_ggml_prepare(&call, node, TFA_DEVICE_CPU));
  CHECK_OK(tfa_ggml_run(&call, NULL, new_memory(NULL, call.scratch_bytes).data));
}

static tfa_tensor random_rows(int64_t tokens) {
  const tfa_tensor rows = new_tensor(NULL, TFA_FORMAT_F32, tokens, HEADS, DIM);
  fill_random(rows.data, (size_t)tokens * HEADS * DIM);
  return rows;
}

// A host can ask for a fork's own bytes, which differ from those that `cache` has by default.
static void check_nearest_encoder(const struct ggml_tensor* node, tfa_tensor rows, tfa_tensor cache) {
  PARAMS(tfa_convert_params, nearest);
  nearest.encoder = TFA_ENCODER_NEAREST;
  nearest.source = rows;
  nearest.destination = new_tensor(NULL, (int32_t)cache.format, KEYS, HEADS, DIM);
  CHECK_OK(tfa_encode(&nearest));
  CHECK(memcmp(cache.data, nearest.destination.data, cache.bytes) != 0);
  tfa_ggml_call call;
  CHECK_OK(tfa_ggml_prepare(&call, node, TFA_DEVICE_CPU));
  call.append.encoder = TFA_ENCODER_NEAREST;
  CHECK_OK(tfa_ggml_run(&call, NULL, NULL));
  CHECK(memcmp(cache.data, nearest.destination.data, cache.bytes) == 0);
}

// SET_ROWS gets the heads of a token merged into one row, and must store what encoding each head does.
static tfa_tensor filled_cache(int type, int32_t format) {
  const tfa_tensor rows = random_rows(KEYS), cache = new_tensor(NULL, format, KEYS, HEADS, DIM);
  int64_t places[KEYS];
  for (int i = 0; i < KEYS; i++) places[i] = i;
  struct ggml_tensor source = tensor_at(rows.data, F32, HEADS * DIM, KEYS, 1);
  struct ggml_tensor indices = tensor_at(places, I64, KEYS, 1, 1);
  struct ggml_tensor node = tensor_at(cache.data, type, HEADS * DIM, KEYS, 1);
  node.op = GGML_OP_SET_ROWS;
  node.src[0] = &source;
  node.src[1] = &indices;
  compute(&node);
  CHECK(memcmp(cache.data, converted(tfa_encode, rows, format, DIM).data, cache.bytes) == 0);
  if (type != F32) check_nearest_encoder(&node, rows, cache);
  return cache;
}

// With the host's rotations round it, a node must give what the fused operator does.
static void check_pair(int k_type, int32_t k_format, int v_type, int32_t v_format) {
  PARAMS(tfa_attention_params, fused);
  fused.q = random_rows(1);
  fused.k = filled_cache(k_type, k_format);
  fused.v = filled_cache(v_type, v_format);
  fused.out = random_rows(1);
  fused.scale = 0.1f;
  fused.workspace = new_memory(NULL, plan_of(&fused).workspace_bytes);
  CHECK_OK(tfa_attention(&fused));

  tfa_tensor out = random_rows(1);
  struct ggml_tensor q =
      head_major(k_type == F32 ? fused.q : converted(tfa_rotate, fused.q, TFA_FORMAT_F32, DIM), F32);
  struct ggml_tensor k = head_major(fused.k, k_type), v = head_major(fused.v, v_type);
  struct ggml_tensor node = tensor_at(out.data, F32, DIM, HEADS, 1);
  node.op = GGML_OP_FLASH_ATTN_EXT;
  node.src[0] = &q;
  node.src[1] = &k;
  node.src[2] = &v;
  memcpy(node.op_params, &fused.scale, sizeof(float));
  compute(&node);
  if (v_type != F32) out = converted(tfa_unrotate, out, TFA_FORMAT_F32, DIM);
  CHECK_CLOSE(out.data, fused.out.data, HEADS * DIM, 1e-5);
}

int main(void) {
  check_pair(TURBO4, TFA_FORMAT_TURBO4, TURBO3, TFA_FORMAT_TURBO3);
  check_pair(F32, TFA_FORMAT_F32, TURBO2, TFA_FORMAT_TURBO2);
  check_pair(TURBO3, TFA_FORMAT_TURBO3, F32, TFA_FORMAT_F32);

  // The same names over other bytes.
  types[TURBO2].block = 32;
  CHECK(tfa_ggml_format((enum ggml_type)TURBO2) == TFA_FORMAT_NONE);
  types[TURBO4].bytes = 68;
  CHECK(tfa_ggml_format((enum ggml_type)TURBO4) == TFA_FORMAT_NONE);
  CHECK(tfa_ggml_format((enum ggml_type)TURBO3) == TFA_FORMAT_NONE);
  puts("passed");
  return 0;
}
