// Runs ggml's FLASH_ATTN_EXT and SET_ROWS nodes on turbo-fattn. Header-only, for C and C++: it is compiled
// against the host's own ggml.h, so it depends on no fork's type numbers or struct layout.
//
//   tfa_ggml_call call;
//   if (tfa_ggml_prepare(&call, node, TFA_DEVICE_AUTO) == TFA_OK) {
//     tfa_ggml_run(&call, stream, /* call.scratch_bytes of device memory */);
//   }
//
// With turbo types it follows the llama.cpp forks: attention takes Q rotated and leaves its output rotated,
// and SET_ROWS rotates each 128 values as it stores them. For the very bytes that a fork's own SET_ROWS
// writes, set TURBO_FATTN_ENCODER=nearest in the environment, or call.append.encoder to TFA_ENCODER_NEAREST
// between the two steps.
#ifndef TURBO_FATTN_GGML_H
#define TURBO_FATTN_GGML_H

#include <math.h>
#include <string.h>

#include "ggml.h"
#include "turbo_fattn.h"

// A node as turbo-fattn will run it. It points at the node and its memory, and owns nothing.
typedef struct tfa_ggml_call {
  // The scratch memory that tfa_ggml_run needs. It may be zero.
  size_t scratch_bytes;
  // Why the last step did not return TFA_OK. It is valid until another call fails on this thread.
  const char* reason;
  const struct ggml_tensor* node;
  // For FLASH_ATTN_EXT.
  tfa_attention_params attention;
  // For SET_ROWS: the rows that the first list of indices places.
  tfa_append_params append;
} tfa_ggml_call;

// Names that start with tfa_ggml_impl_ are private. Those that return a string return why the node cannot be
// served, or null if it can.

static inline int32_t tfa_ggml_impl_named_format(enum ggml_type type) {
  const int32_t format = tfa_format_from_name(ggml_type_name(type));
  const int64_t block = ggml_blck_size(type);
  const bool same = block == tfa_block_values(format) && ggml_type_size(type) == tfa_row_bytes(format, block);
  return same ? format : TFA_FORMAT_NONE;
}

// The TFA_FORMAT_ value that has the same bytes as a type of this host, or TFA_FORMAT_NONE.
static inline int32_t tfa_ggml_format(enum ggml_type type) {
  const int32_t format = tfa_ggml_impl_named_format(type);
  if (format != TFA_FORMAT_TURBO3) return format;
  // An older turbo3 has the same size and other centroids. The forks that have it have a larger turbo4.
  for (int number = 0; number < GGML_TYPE_COUNT; number++) {
    const enum ggml_type other = (enum ggml_type)number;
    const char* name = ggml_type_name(other);
    if (name && strcmp(name, "turbo4") == 0 && !tfa_ggml_impl_named_format(other)) return TFA_FORMAT_NONE;
  }
  return format;
}

// ggml's axes are [dim, tokens, heads, batch] if `token_axis` is 1, and [dim, heads, tokens, batch] if 2.
static inline const char* tfa_ggml_impl_tensor(tfa_tensor* to, const struct ggml_tensor* from,
                                               int token_axis) {
  const int32_t format = tfa_ggml_format(from->type);
  if (format == TFA_FORMAT_NONE) return "a tensor's type is not one of turbo-fattn's formats";
  if (from->nb[0] != ggml_type_size(from->type)) return "the values of a row are not adjacent";
  if (from->ne[0] % ggml_blck_size(from->type) != 0) return "a row ends inside a block";
  const int axes[4] = {3, token_axis, 3 - token_axis, 0};
  for (int i = 0; i < 4; i++) {
    to->shape[i] = from->ne[axes[i]];
    if (to->shape[i] == 0) return "a tensor is empty";
    if (i < 3) to->strides[i] = (int64_t)from->nb[axes[i]];
  }
  // turbo-fattn would read these strides as packed.
  if (!(from->nb[1] | from->nb[2] | from->nb[3])) return "all rows of a tensor share one place";
  to->data = from->data;
  to->bytes = ggml_nbytes(from);
  to->format = format;
  return NULL;
}

static inline bool tfa_ggml_impl_is_plain(const tfa_tensor* tensor) {
  return tfa_block_values((int32_t)tensor->format) == 1;
}

// A fork or a later ggml may give a node more than this header knows of.
static inline const char* tfa_ggml_impl_extras(const struct ggml_tensor* node, int sources, size_t params) {
  for (int i = sources; i < GGML_MAX_SRC; i++) {
    if (node->src[i]) return "the node has an unknown source";
  }
  for (size_t i = params; i < sizeof node->op_params / sizeof node->op_params[0]; i++) {
    if (node->op_params[i] != 0) return "the node has an unknown parameter";
  }
  return NULL;
}

static inline const char* tfa_ggml_impl_options(tfa_attention_params* to, const struct ggml_tensor* node) {
  const struct ggml_tensor *mask = node->src[3], *sinks = node->src[4];
  const int64_t* q = to->q.shape;
  memcpy(&to->scale, &node->op_params[0], sizeof(float));
  memcpy(&to->max_bias, &node->op_params[1], sizeof(float));
  memcpy(&to->softcap, &node->op_params[2], sizeof(float));
  to->flags = TFA_HAS_SCALE | TFA_QUERY_ROTATED | TFA_OUTPUT_ROTATED;
  if (!isfinite(to->scale + to->max_bias + to->softcap) || to->max_bias < 0 || to->softcap < 0) {
    return "the scale, max_bias or soft cap is out of range";
  }
  // Sums are always in f32, which meets both.
  if (node->op_params[3] != GGML_PREC_DEFAULT && node->op_params[3] != GGML_PREC_F32) {
    return "the precision is unknown";
  }
  if (sinks) {
    if (sinks->type != GGML_TYPE_F32 || sinks->ne[0] != q[2] || sinks->nb[0] != sizeof(float)) {
      return "the sinks are not one adjacent f32 for each head";
    }
    to->sinks.data = sinks->data;
    to->sinks.bytes = ggml_nbytes(sinks);
  }
  // turbo-fattn would take the distances from the positions, which ggml does not.
  if (!mask) return to->max_bias > 0 ? "ALiBi has no mask" : NULL;
  if (mask->type != GGML_TYPE_F16) return "the mask is not f16";
  if (mask->ne[0] < to->k.shape[1] || mask->ne[1] < q[1]) return "the mask is smaller than the scores";
  if ((mask->ne[2] != 1 && mask->ne[2] != q[2]) || (mask->ne[3] != 1 && mask->ne[3] != q[0])) {
    return "the mask repeats over some of the heads or streams";
  }
  return tfa_ggml_impl_tensor(&to->mask, mask, 1);
}

static inline const char* tfa_ggml_impl_attention(tfa_attention_params* to, const struct ggml_tensor* node) {
  const char* why = tfa_ggml_impl_extras(node, 5, 4);
  if (!why) why = tfa_ggml_impl_tensor(&to->q, node->src[0], 1);
  if (!why) why = tfa_ggml_impl_tensor(&to->k, node->src[1], 1);
  if (!why) why = tfa_ggml_impl_tensor(&to->v, node->src[2], 1);
  if (!why) why = tfa_ggml_impl_tensor(&to->out, node, 2);
  if (why) return why;
  const int64_t *q = to->q.shape, *k = to->k.shape, *v = to->v.shape;
  if (!tfa_ggml_impl_is_plain(&to->q)) return "Q is quantised";
  if (v[1] != k[1] || v[2] != k[2]) return "K and V differ in their keys or heads";
  if ((k[0] != 1 && k[0] != q[0]) || (v[0] != 1 && v[0] != q[0])) return "K or V serves some of the streams";
  return tfa_ggml_impl_options(to, node);
}

// Source row [i, i2, i3] goes where index [i, i2 % lists, i3 % planes] says. So for each i3, one list serves
// every `lists`-th i2, and those are the heads of one append.
static inline const char* tfa_ggml_impl_set_rows(tfa_append_params* to, const struct ggml_tensor* node) {
  const struct ggml_tensor* indices = node->src[1];
  const int64_t lists = indices->ne[1], most_appends = 64;
  const char* why = tfa_ggml_impl_extras(node, 3, 1);
  if (!why) why = tfa_ggml_impl_tensor(&to->k, node->src[0], 1);
  if (!why) why = tfa_ggml_impl_tensor(&to->k_cache, node, 1);
  if (why) return why;
  if (node->op_params[0] != 0 && node->op_params[0] != 128) return "the rotation's group size is not 128";
  if (!tfa_ggml_impl_is_plain(&to->k)) return "the source is quantised";
  if (indices->type != GGML_TYPE_I32 && indices->type != GGML_TYPE_I64)
    return "the indices are not i32 or i64";
  if (indices->nb[0] != ggml_type_size(indices->type)) return "the indices are not adjacent";
  const struct ggml_tensor* source = node->src[0];
  if ((source->view_src ? source->view_src : source) == node->view_src)
    return "the source is part of the cache";
  // The host's kernel is the better one for both.
  if (node->ne[0] == 1) return "the rows are single values";
  if (lists * node->ne[3] > most_appends) return "the node would take too many launches";
  to->index_type = indices->type == GGML_TYPE_I32 ? TFA_INDEX_I32 : TFA_INDEX_I64;
  to->rows.data = indices->data;
  to->rows.bytes = ggml_nbytes(indices);
  to->k.shape[0] = to->k_cache.shape[0] = 1;
  to->k.shape[2] = to->k_cache.shape[2] = node->ne[2] / lists;
  to->k.strides[2] *= lists;
  to->k_cache.strides[2] *= lists;
  return NULL;
}

static inline void tfa_ggml_impl_skip(void** data, size_t* bytes, size_t offset) {
  // Null stays null, so that it is refused as such.
  if (*data) *data = (char*)*data + offset;
  *bytes -= offset;
}

static inline int32_t tfa_ggml_impl_append_all(const tfa_ggml_call* call, void* stream) {
  const struct ggml_tensor *cache = call->node, *source = cache->src[0], *indices = cache->src[1];
  for (size_t i3 = 0; i3 < (size_t)cache->ne[3]; i3++) {
    for (size_t list = 0; list < (size_t)indices->ne[1]; list++) {
      const size_t plane = i3 % (size_t)indices->ne[2];
      tfa_append_params part = call->append;
      part.stream = stream;
      tfa_ggml_impl_skip(&part.k.data, &part.k.bytes, list * source->nb[2] + i3 * source->nb[3]);
      tfa_ggml_impl_skip(&part.k_cache.data, &part.k_cache.bytes, list * cache->nb[2] + i3 * cache->nb[3]);
      tfa_ggml_impl_skip(&part.rows.data, &part.rows.bytes, list * indices->nb[1] + plane * indices->nb[2]);
      const int32_t status = tfa_append(&part);
      if (status != TFA_OK) return status;
    }
  }
  return TFA_OK;
}

static inline int32_t tfa_ggml_impl_finish(tfa_ggml_call* call, int32_t status) {
  call->reason = status == TFA_OK ? "" : tfa_last_error();
  return status;
}

// Says whether `device`, a TFA_DEVICE_ value, can serve a node, and fills `call`. A node of any other
// operator is TFA_UNSUPPORTED. The tensors need no memory yet, unless the call is to be run.
static inline int32_t tfa_ggml_prepare(tfa_ggml_call* call, const struct ggml_tensor* node, int32_t device) {
  call->scratch_bytes = 0;
  call->node = NULL;
  if (node->op == GGML_OP_FLASH_ATTN_EXT) {
    memset(&call->attention, 0, sizeof call->attention);
    call->attention.struct_size = sizeof call->attention;
    call->attention.device = device;
    call->reason = tfa_ggml_impl_attention(&call->attention, node);
  } else if (node->op == GGML_OP_SET_ROWS) {
    memset(&call->append, 0, sizeof call->append);
    call->append.struct_size = sizeof call->append;
    call->append.device = device;
    call->reason = tfa_ggml_impl_set_rows(&call->append, node);
  } else {
    call->reason = "the operator is not FLASH_ATTN_EXT or SET_ROWS";
  }
  if (call->reason) return TFA_UNSUPPORTED;

  if (node->op == GGML_OP_FLASH_ATTN_EXT) {
    tfa_plan plan = {sizeof plan, 0, 0, 0, 0};
    const int32_t status = tfa_attention_plan(&call->attention, &plan);
    if (status != TFA_OK) return tfa_ggml_impl_finish(call, status);
    call->attention.device = plan.device;
    call->scratch_bytes = plan.workspace_bytes;
  } else {
    // An append of no rows checks all but the memory, and runs nothing.
    tfa_append_params empty = call->append;
    empty.k.shape[1] = empty.k_cache.shape[1] = 0;
    const int32_t status = tfa_append(&empty);
    if (status != TFA_OK) return tfa_ggml_impl_finish(call, status);
  }
  call->node = node;
  return tfa_ggml_impl_finish(call, TFA_OK);
}

// Queues a prepared call on a cudaStream_t (null on the CPU). `scratch` has `call->scratch_bytes`, is aligned
// to 16 bytes, and may be reused by later work on the stream. After TFA_UNSUPPORTED nothing was written.
static inline int32_t tfa_ggml_run(tfa_ggml_call* call, void* stream, void* scratch) {
  if (!call->node) {
    call->reason = "call: tfa_ggml_prepare did not return TFA_OK for it";
    return TFA_INVALID;
  }
  if (call->node->op == GGML_OP_SET_ROWS)
    return tfa_ggml_impl_finish(call, tfa_ggml_impl_append_all(call, stream));
  call->attention.stream = stream;
  call->attention.workspace.data = scratch;
  call->attention.workspace.bytes = call->scratch_bytes;
  return tfa_ggml_impl_finish(call, tfa_attention(&call->attention));
}

#endif
