// Radix select and stream compaction, by a thread group.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "base/host_device.h"

namespace braid::plan {

/// Calls `place(index, item, before)` for each `item = load(index)` below `size`, where `before[k]` counts
/// the earlier items with `kind_of(item) == k`. Returns those counts over all. Adjacent threads take adjacent
/// items.
template <typename Group, int kKinds, typename Load, typename KindOf, typename Place>
BRAID_HOST_DEVICE std::array<int, kKinds> count_items(int size, Load load, KindOf kind_of, Place place) {
  using Lanes = typename Group::Lanes;
  constexpr int kItems = 4;  // For each thread, between two scans by the whole group.
  const int lane = Group::rank() % Lanes::kSize;
  std::array<int, kKinds> totals{};
  for (int round = 0; round < size; round += kItems * Group::kSize) {
    const auto index_of = [&](int own) {
      return round + (Group::rank() - lane) * kItems + own * Lanes::kSize + lane;
    };
    decltype(load(0)) items[kItems];
    BRAID_UNROLL(kItems)
    for (int own = 0; own < kItems; ++own) items[own] = load(min_of(index_of(own), size - 1));

    std::array<int, kKinds> before[kItems];
    BRAID_UNROLL(4)
    for (int kind = 0; kind < kKinds; ++kind) {
      int in_lanes = 0;
      BRAID_UNROLL(kItems)
      for (int own = 0; own < kItems; ++own)
        before[own][kind] =
            Lanes::count_before(index_of(own) < size && kind_of(items[own]) == kind, in_lanes);
      const int before_lanes =
          Group::scan(lane == Lanes::kSize - 1 ? in_lanes : 0, totals[kind], std::plus());
      for (auto& counts : before) counts[kind] += before_lanes;
    }
    BRAID_UNROLL(kItems)
    for (int own = 0; own < kItems; ++own) {
      if (index_of(own) < size) place(index_of(own), items[own], before[own]);
    }
  }
  return totals;
}

/// The same for items that are true or false. `before` counts the true ones.
template <typename Group, typename Load, typename Place>
BRAID_HOST_DEVICE int count_true(int size, Load load, Place place) {
  return count_items<Group, 1>(
      size, load, [](bool item) { return item ? 0 : 1; },
      [&](int index, bool item, const std::array<int, 1>& before) { place(index, item, before[0]); })[0];
}

/// The group shares one of these.
class RadixSelect {
 public:
  struct Found {
    std::uint32_t key;
    int smaller;  ///< How many keys are smaller.
  };

  static constexpr int kDigitBits = 8;
  static constexpr int kDigits = 1 << kDigitBits;

  /// The key that a sort of `key_at(0)` to `key_at(size - 1)` would put at `rank`. Keys have kBits bits.
  template <typename Group, int kBits, typename KeyAt>
  BRAID_HOST_DEVICE Found find(KeyAt key_at, int size, int rank) {
    Found prefix{0, 0};
    for (int shift = kBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
      count_digits<Group>([&](int index) { return key_at(index) >> shift; }, size, prefix);
      prefix = extend<Group>(prefix, rank);
    }
    return prefix;
  }

  /// Makes the histogram of the last digit of those numbers whose other digits are `prefix`.
  template <typename Group, typename NumberAt>
  BRAID_HOST_DEVICE void count_digits(NumberAt number_at, int size, Found prefix) {
    for (int digit = Group::rank(); digit < kDigits; digit += Group::kSize) counts_[digit] = 0;
    Group::sync();
    BRAID_UNROLL(8)
    for (int index = Group::rank(); index < size; index += Group::kSize) {
      const std::uint32_t number = number_at(index);
      if (number >> kDigitBits == prefix.key) Group::fetch_add(&counts_[number % kDigits]);
    }
    Group::sync();
  }

  BRAID_HOST_DEVICE int& count_of(int digit) { return counts_[digit]; }

  /// `prefix`, and after it the digit of the histogram in which `rank` falls.
  template <typename Group>
  BRAID_HOST_DEVICE Found extend(Found prefix, int rank) {
    find_digit<Group>(prefix, rank);
    Group::sync();
    return found_;
  }

 private:
  template <typename Group>
  BRAID_HOST_DEVICE void find_digit(Found prefix, int rank) {
    constexpr int kOwn = ceil_div(int{kDigits}, int{Group::kSize});
    const int first = Group::rank() * kOwn;
    const int end = min_of(first + kOwn, int{kDigits});
    int sum = 0;
    for (int digit = first; digit < end; ++digit) sum += counts_[digit];
    int smaller = Group::scan(sum, prefix.smaller, std::plus());
    if (rank < smaller || rank >= smaller + sum) return;
    int digit = first;
    while (smaller + counts_[digit] <= rank) smaller += counts_[digit++];
    found_ = {prefix.key << kDigitBits | digit, smaller};
  }

  int counts_[kDigits];
  Found found_;
};

}  // namespace braid::plan
