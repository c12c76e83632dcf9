// Times the same FLASH_ATTN_EXT nodes on ggml's CPU back end and, through the adapter, on ours.
#include <chrono>

#include "../../tests/ggml/host.h"

namespace {

// Llama-3.1-8B's attention.
constexpr int64_t kDim = 128, kQueryHeads = 32, kKvHeads = 8;

template <class Work>
double median_microseconds(Work work) {
  std::vector<double> times;
  work();
  for (int run = 0; run < 15; run++) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void time_case(ggml_type type, int64_t keys, int64_t queries, int threads) {
  const Context context(2 * ggml_row_size(type, kDim * kKvHeads * keys) + (16 << 20));
  ggml_tensor* q = head_major(context, random_tensor(context, GGML_TYPE_F32, kDim, kQueryHeads, queries));
  ggml_tensor* k = head_major(context, random_tensor(context, type, kDim, kKvHeads, keys));
  ggml_tensor* v = head_major(context, random_tensor(context, type, kDim, kKvHeads, keys));
  ggml_tensor* mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, keys, queries);
  memset(mask->data, 0, ggml_nbytes(mask));
  ggml_tensor* node = ggml_flash_attn_ext(context, q, k, v, mask, 1 / sqrtf(kDim), 0, 0);

  std::vector<char> scratch;
  const double ours = median_microseconds([&] { compute_with_adapter(node, scratch); });
  const std::vector<float> our_values = load(node);

  ggml_cgraph* graph = graph_of(context, node);
  ggml_cplan plan = ggml_graph_plan(graph, threads, nullptr);
  std::vector<uint8_t> work(plan.work_size);
  plan.work_data = work.data();
  const double theirs =
      median_microseconds([&] { CHECK(ggml_graph_compute(graph, &plan) == GGML_STATUS_SUCCESS); });

  // Only that both did the same job: over this many keys, ggml's f16 sums are far from exact.
  CHECK_CLOSE(load(node).data(), our_values.data(), our_values.size(), 0.1);
  printf("%-5s %6d %7d %10.0f %14.0f %8.1f\n", ggml_type_name(type), static_cast<int>(keys),
         static_cast<int>(queries), theirs, ours, theirs / ours);
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc == 2);
  const int threads = atoi(argv[1]);
  ggml_cpu_init();
  printf("ggml %s, built with AVX2: %d, AVX-512: %d, NEON: %d; %d threads each\n", ggml_version(),
         ggml_cpu_has_avx2(), ggml_cpu_has_avx512(), ggml_cpu_has_neon(), threads);
  puts("cache   keys queries    ggml_us turbo_fattn_us speed-up");
  for (ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
    for (int64_t keys : {4096, 32768}) {
      for (int64_t queries : {1, 4}) time_case(type, keys, queries, threads);
    }
  }
}
