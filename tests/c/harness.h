// What the C tests share. They are valid C11 and C++17, and run on the GPU when TEST_ON_GPU is defined.
#ifndef HARNESS_H
#define HARNESS_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <turbo_fattn.h>

#define CHECK(holds) check(holds, #holds, __FILE__, __LINE__)
#define CHECK_OK(call) CHECK((call) == TFA_OK)
#define CHECK_REFUSED(call, status, text) CHECK((call) == (status) && strstr(tfa_last_error(), text) != NULL)
#define CHECK_CLOSE(actual, expected, count, limit) CHECK(is_close(actual, expected, count, limit))

// Declares a zeroed parameter struct in the way that both languages accept.
#define SIZED(type, name)        \
  type name;                     \
  memset(&name, 0, sizeof name); \
  name.struct_size = sizeof name

#define PARAMS(type, name)   \
  SIZED(type, name);         \
  name.device = TEST_DEVICE; \
  name.stream = test_stream()

static inline void check(int holds, const char* text, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, tfa_last_error());
  exit(1);
}

#ifdef TEST_ON_GPU
#include <cuda_runtime_api.h>

#define TEST_DEVICE TFA_DEVICE_AUTO
#define ATTENTION_ERROR_LIMIT 2e-3
#define CHECK_CUDA(call) CHECK((call) == cudaSuccess)

static inline cudaStream_t test_stream(void) {
  static cudaStream_t stream;
  if (!stream) CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static inline void* allocate(size_t bytes) {
  void* data = NULL;
  CHECK_CUDA(cudaMalloc(&data, bytes));
  CHECK_CUDA(cudaMemsetAsync(data, 0, bytes, test_stream()));
  return data;
}

static inline void copy(void* to, const void* from, size_t bytes) {
  CHECK_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, test_stream()));
  CHECK_CUDA(cudaStreamSynchronize(test_stream()));
}

static inline cudaGraphExec_t capture(const tfa_append_params* append,
                                      const tfa_attention_params* attention) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK_CUDA(cudaStreamBeginCapture(test_stream(), cudaStreamCaptureModeGlobal));
  CHECK_OK(tfa_append(append));
  CHECK_OK(tfa_attention(attention));
  CHECK_CUDA(cudaStreamEndCapture(test_stream(), &graph));
  CHECK_CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  CHECK_CUDA(cudaGraphDestroy(graph));
  return executable;
}
#else
#define TEST_DEVICE TFA_DEVICE_CPU
#define ATTENTION_ERROR_LIMIT 1e-5

static inline void* test_stream(void) { return NULL; }

static inline void* allocate(size_t bytes) {
  void* data = calloc(bytes, 1);
  CHECK(data != NULL);
  return data;
}

static inline void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#endif

// Device memory that holds `values`, or zeros if that is null. It lasts until the program ends.
static inline tfa_memory new_memory(const void* values, size_t bytes) {
  tfa_memory memory = {bytes ? allocate(bytes) : NULL, bytes};
  if (values) copy(memory.data, values, bytes);
  return memory;
}

// A packed tensor with a batch of one.
static inline tfa_tensor new_tensor(const void* values, int32_t format, int64_t tokens, int64_t heads,
                                    int64_t dim) {
  const tfa_memory memory = new_memory(values, (size_t)(tokens * heads) * tfa_row_bytes(format, dim));
  const tfa_tensor tensor = {memory.data, memory.bytes, format, {1, tokens, heads, dim}, {0, 0, 0}};
  return tensor;
}

static inline void download(void* host, tfa_tensor tensor) { copy(host, tensor.data, tensor.bytes); }

static inline tfa_plan plan_of(const tfa_attention_params* params) {
  SIZED(tfa_plan, plan);
  CHECK_OK(tfa_attention_plan(params, &plan));
  return plan;
}

static inline void attend(tfa_attention_params params) {
  params.workspace = new_memory(NULL, plan_of(&params).workspace_bytes);
  CHECK_OK(tfa_attention(&params));
}

typedef int32_t conversion(const tfa_convert_params*);

static inline tfa_tensor converted(conversion* run, tfa_tensor source, int32_t format, int64_t dim) {
  PARAMS(tfa_convert_params, params);
  params.source = source;
  params.destination = new_tensor(NULL, format, source.shape[1], source.shape[2], dim);
  CHECK_OK(run(&params));
  return params.destination;
}

static inline void download_decoded(float* host, tfa_tensor stored) {
  download(host, converted(tfa_decode, stored, TFA_FORMAT_F32, stored.shape[3]));
}

static inline uint32_t* new_status_word(void) { return (uint32_t*)allocate(sizeof(uint32_t)); }

static inline uint32_t read_status(const uint32_t* status_word) {
  uint32_t word;
  copy(&word, status_word, sizeof word);
  return word;
}

// Uniform in [-2, 2), which gives the softmax some peaks.
static inline void fill_random(float* values, size_t count) {
  static uint32_t state = 1;
  for (size_t i = 0; i < count; i++) {
    state = state * 1664525u + 1013904223u;
    values[i] = (float)(state >> 8) / (1 << 22) - 2;
  }
}

// In the L2 norm. It is not finite if only zeros were expected.
static inline double relative_error(const float* actual, const float* expected, size_t count) {
  double error = 0, size = 0;
  for (size_t i = 0; i < count; i++) {
    error += pow((double)actual[i] - expected[i], 2);
    size += pow(expected[i], 2);
  }
  return sqrt(error / size);
}

static inline int is_close(const float* actual, const float* expected, size_t count, double limit) {
  const double error = relative_error(actual, expected, count);
  const int close = error <= limit;
  if (!close) fprintf(stderr, "the error is %g, and the limit %g\n", error, limit);
  return close;
}

#endif
