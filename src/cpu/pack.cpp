#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/rowwise.h"

namespace braid::cpu {
namespace {

template <typename Visit>
void for_each_copy(const PackJob& job, Site site, Visit visit) {
  braid::for_each_copy(job.routes.data(), static_cast<int>(job.routes.size()), job.format,
                       job.rewrite.extent.samples, site, visit);
}

void encode(std::span<const float> row, HeadFormat format, DType dtype, std::byte* head) {
  if (format.coding == Coding::kExact) {
    store_row({.data = head, .dtype = dtype, .channel_stride = 1}, {}, static_cast<int>(row.size()),
              row.data());
    return;
  }
  float peak = 0;
  for (const float value : row) peak = std::isnan(value) ? value : std::max(peak, std::abs(value));
  const Quantizer quantizer(peak);
  std::ranges::transform(row, reinterpret_cast<std::int8_t*>(head),
                         [&](float value) { return quantizer.code_of(value); });
  format.step_of(head) = quantizer.step();
}

void decode(std::byte* head, HeadFormat format, DType dtype, std::span<float> row) {
  if (format.coding == Coding::kExact) {
    load_row({.data = head, .dtype = dtype, .channel_stride = 1}, {}, static_cast<int>(row.size()),
             row.data());
    return;
  }
  const float step = format.step_of(head);
  std::ranges::transform(std::span(reinterpret_cast<const std::int8_t*>(head), row.size()), row.begin(),
                         [&](std::int8_t code) { return static_cast<float>(code) * step; });
}

}  // namespace

void pack(const PackJob& job, int threads) {
  const Rewrite& rewrite = job.rewrite;
  const int channels = rewrite.extent.channels;
  for_each_transformed(rewrite, threads, [&](Site site, const Row& row) {
    for_each_copy(job, site, [&](std::byte* head) {
      encode(std::span(row).first(channels), job.format, rewrite.source.dtype, head);
    });
  });
}

void unpack(const PackJob& job, int threads) {
  const Rewrite& rewrite = job.rewrite;
  const int channels = rewrite.extent.channels;
  for_each_position(rewrite.extent, threads, [&](Site site) {
    Row sum;
    Row copy;
    for (; site.head < rewrite.extent.heads; ++site.head) {
      std::fill_n(sum.begin(), channels, 0.0F);
      for_each_copy(job, site, [&](std::byte* head) {
        decode(head, job.format, rewrite.target.dtype, std::span(copy).first(channels));
        std::ranges::transform(std::span(copy).first(channels), sum, sum.begin(), std::plus{});
      });
      store_row(rewrite.target, site, channels, sum.data());
    }
  });
}

}  // namespace braid::cpu
