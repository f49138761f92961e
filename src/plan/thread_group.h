// Planning code is written once, for a group of threads in lockstep: one thread here, and a warp or a
// thread block in cuda/tile/thread_group.cuh. The functions are collective: every thread passes a value and
// gets the result.
#pragma once

#include <atomic>
#include <cstdint>

namespace braid::plan {

struct SingleThread {
  static constexpr int kSize = 1;

  /// The part of a group that can vote, which on a GPU is a warp.
  using Lanes = SingleThread;

  static int rank() { return 0; }

  /// Marks a condition as uniform across the group, so that the compiler knows that it does not diverge.
  static bool uniform(bool condition) { return condition; }

  static int min(int value) { return value; }
  static std::uint32_t reduce_or(std::uint32_t bits) { return bits; }

  /// Makes each thread's earlier writes visible to the others.
  static void sync() {}

  // These two are not collective. They are atomic with respect to all groups that run at the same time.
  static int fetch_add(int* counter, int amount = 1) {
    return std::atomic_ref(*counter).fetch_add(amount, std::memory_order_relaxed);
  }
  static void fetch_or(std::uint32_t* word, std::uint32_t bits) {
    std::atomic_ref(*word).fetch_or(bits, std::memory_order_relaxed);
  }

  /// A `scan` that adds 1 for each thread in which `condition` holds. Only Lanes have it.
  static int count_before(bool condition, int& total) { return condition ? total++ : total; }

  /// An exclusive scan that starts from `total`, and updates `total` to include all the values.
  template <typename Number, typename Combine>
  static Number scan(Number value, Number& total, Combine combine) {
    const Number before = total;
    total = combine(total, value);
    return before;
  }
};

}  // namespace braid::plan
