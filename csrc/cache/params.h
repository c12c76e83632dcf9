/* What Rust passes to the kernels of the cache type. */
#pragma once

#include "abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/** It lives on the device, so that a replayed graph can advance it. */
typedef struct {
  int32_t tokens;
  /** The position after the last compressed token. */
  int32_t recent_start;
  /** Whether the last append did not fit. */
  int32_t refused;
} CacheLength;

typedef struct {
  /** `means` is absent for values, and for plain keys. */
  RowTensor source, exact, compressed, means;
  int32_t run_bytes, row_bytes, aligned_runs;
  CodeSearch search;
} CacheSide;

typedef struct {
  CacheSide sides[2];
  /** The current length, and the one that an append is on its way to. */
  CacheLength* lengths;
  uint32_t* status;
  int32_t tokens, capacity;
  Divisor heads;
  /** Runs of 128 values in a row of the longer side. */
  Divisor row_runs;
  /** Whether there are only keys, which all get compressed. */
  int32_t moves_keys;
} CacheAppendParams;

typedef struct {
  CacheLength* length;
  int32_t tokens;
} TruncateParams;

typedef struct {
  RowTensor keys, means;
  Divisor heads;
  /** The first key's place among the compressed ones. */
  int32_t first_key, rows;
} AddMeansParams;

typedef struct {
  /** Its K and V are the exact rows. */
  AttentionParams attention;
  RowTensor means;
  const CacheLength* length;
  /** The second index of a block counts these first, then the runs of V, and then shares of the means. */
  Divisor exact_splits;
  /** Runs of 128 values in a row of Q. */
  Divisor key_runs;
  /** Bytes from one staged query to the next, and byte offsets in shared memory. */
  int32_t query_pitch, queries, peaks, weights, values;
} CacheAttendParams;

const void* turbo_fattn_compress_kernel(void);
const void* turbo_fattn_keep_kernel(void);
const void* turbo_fattn_truncate_kernel(void);
const void* turbo_fattn_add_means_kernel(void);
const void* turbo_fattn_begin_attention_kernel(void);

#ifdef __cplusplus
}
#endif
