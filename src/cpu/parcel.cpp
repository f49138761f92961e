#include "cpu/parcel.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/element.h"
#include "cpu/rowwise.h"

namespace braid::cpu {
namespace {

template <typename Visit>
void for_each_copy(const Parcel& parcel, Site site, Visit visit) {
  braid::for_each_copy(parcel.routes.data(), static_cast<int>(parcel.routes.size()), parcel.format,
                       parcel.rewrite.extent.samples, site, visit);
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

void pack(const Parcel& parcel, int threads) {
  const Rewrite& job = parcel.rewrite;
  const int channels = job.extent.channels;
  for_each_position(job.extent, threads, [&](Site site) {
    const Moments moments = moments_across_heads(job.source, job.extent, job.transform, site);
    Row row;
    for (; site.head < job.extent.heads; ++site.head) {
      load_row(job.source, site, channels, row.data());
      transform_row(job.transform, site, moments, channels, row.data());
      for_each_copy(parcel, site, [&](std::byte* head) {
        encode(std::span(row).first(channels), parcel.format, job.source.dtype, head);
      });
    }
  });
}

void unpack(const Parcel& parcel, int threads) {
  const Rewrite& job = parcel.rewrite;
  const int channels = job.extent.channels;
  for_each_position(job.extent, threads, [&](Site site) {
    Row sum;
    Row copy;
    for (; site.head < job.extent.heads; ++site.head) {
      std::fill_n(sum.begin(), channels, 0.0F);
      for_each_copy(parcel, site, [&](std::byte* head) {
        decode(head, parcel.format, job.target.dtype, std::span(copy).first(channels));
        std::ranges::transform(std::span(copy).first(channels), sum, sum.begin(), std::plus{});
      });
      store_row(job.target, site, channels, sum.data());
    }
  });
}

}  // namespace braid::cpu
