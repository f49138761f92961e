// A padded prompt and an image attend to each other, with QK norm and RoPE. It runs on a GPU if there is one.
#include <braid/braid.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <memory>
#include <new>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadDim = 64;
constexpr std::int64_t kTextRows = 77;
constexpr std::int64_t kPromptRows = 12;
constexpr std::int64_t kImageRows = 256;

/// Owns tensors that both the host and the device can reach.
class Arena {
 public:
  Arena() {
#ifdef WITH_CUDA
    if (int gpus = 0; cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0)
      device_.kind = braid::DeviceKind::kCuda;
#endif
  }

  [[nodiscard]] braid::Device device() const { return device_; }

  template <typename Element>
  braid::MutableView tensor(braid::DType dtype, std::initializer_list<std::int64_t> shape,
                            const std::function<Element(std::int64_t)>& element) {
    const std::int64_t count = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
    auto* const data = static_cast<Element*>(blocks_.emplace_back(allocate(count * sizeof(Element))).get());
    for (std::int64_t index = 0; index < count; ++index) data[index] = element(index);
    return braid::MutableView::contiguous(data, dtype, shape);
  }

  /// Braid only queues its work on a GPU.
  void wait() const {
#ifdef WITH_CUDA
    if (device_.kind == braid::DeviceKind::kCuda && cudaDeviceSynchronize() != cudaSuccess) std::abort();
#endif
  }

 private:
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): with CUDA, it looks at the device.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const {
#ifdef WITH_CUDA
    if (void* memory = nullptr; device_.kind == braid::DeviceKind::kCuda) {
      if (cudaMallocManaged(&memory, bytes) != cudaSuccess) throw std::bad_alloc();
      return {memory, cudaFree};
    }
#endif
    return std::make_shared<std::byte[]>(bytes);
  }

  braid::Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};

int run() {
  Arena arena;
  std::mt19937 engine;  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same numbers on every run.
  const auto floats = [&](std::initializer_list<std::int64_t> shape, auto element) {
    return arena.tensor<float>(braid::DType::kFloat32, shape, element);
  };
  const auto noise = [&](std::int64_t /*index*/) { return std::normal_distribution<float>()(engine); };
  const auto rows = [&](std::int64_t count, auto element) {
    return floats({1, count, kHeads, kHeadDim}, element);
  };

  constexpr std::int64_t kPairs = kHeadDim / 2;
  const auto angle = [](std::int64_t index) {
    const std::int64_t row = index / kPairs;
    return static_cast<float>(row) * std::pow(1e4F, -static_cast<float>(index % kPairs) / kPairs);
  };
  const braid::Rope rope{
      .cos = floats({kImageRows, kPairs}, [&](std::int64_t index) { return std::cos(angle(index)); }),
      .sin = floats({kImageRows, kPairs}, [&](std::int64_t index) { return std::sin(angle(index)); })};
  const braid::Norm norm{.kind = braid::NormKind::kRms};
  const braid::Transform text{.norm = norm};
  const braid::Transform image{.norm = norm, .rope = rope};

  // Every value is 1, so every mean of values is too, unless the NaN in the prompt's padding leaks.
  const auto one = [](std::int64_t /*index*/) { return 1.0F; };
  const auto padded = [](std::int64_t index) { return index < kPromptRows * kHeads * kHeadDim ? 1.0F : NAN; };
  const braid::TensorView live = arena.tensor<bool>(braid::DType::kBool, {1, kTextRows},
                                                    [](std::int64_t row) { return row < kPromptRows; });

  const braid::Problem problem{
      .queries = {{.q = rows(kTextRows, noise), .transform = text, .out = rows(kTextRows, noise)},
                  {.q = rows(kImageRows, noise), .transform = image, .out = rows(kImageRows, noise)}},
      .keys = {{.k = rows(kTextRows, noise), .v = rows(kTextRows, padded), .transform = text, .mask = live},
               {.k = rows(kImageRows, noise), .v = rows(kImageRows, one), .transform = image}}};
  braid::attention(problem, {.device = arena.device()});
  arena.wait();

  const std::span out(static_cast<const float*>(problem.queries[1].out.data), kImageRows * kHeads * kHeadDim);
  const bool is_right = std::ranges::all_of(out, [](float mean) { return std::abs(mean - 1) < 1e-5F; });
  std::cout << "Braid " << braid::build_info().version << ", "
            << braid::describe_kernel(arena.device(), braid::DType::kFloat32, kHeadDim) << ": "
            << (is_right ? "right" : "wrong") << "\n";
  return is_right ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace

int main() {
  try {
    return run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return EXIT_FAILURE;
  }
}
