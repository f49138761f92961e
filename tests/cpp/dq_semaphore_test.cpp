#include "plan/dq_semaphore.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace braid::plan {
namespace {

struct Atomics {
  static int read(int* semaphore, int old) {
    std::atomic_ref(*semaphore).wait(old);
    return std::atomic_ref(*semaphore).load();
  }

  static void write(int* semaphore, int value) {
    std::atomic_ref(*semaphore).store(value);
    std::atomic_ref(*semaphore).notify_all();
  }
};

using Semaphore = DqSemaphore<Atomics>;

constexpr int kTiles = 6;
constexpr int kPositions = 400;

/// For each position, the tiles in the order in which they added to it. Each skips random runs of positions.
std::vector<std::vector<int>> run_chain(int granularity, unsigned seed) {
  std::vector<std::vector<int>> additions(kPositions);
  std::mutex mutex;
  int semaphores[kTiles] = {};
  const auto run_tile = [&](int tile) {
    std::minstd_rand random(seed * kTiles + tile + 1);
    const auto below = [&](int limit) { return std::uniform_int_distribution(0, limit - 1)(random); };
    Semaphore semaphore({&semaphores[tile], tile > 0 ? &semaphores[tile - 1] : nullptr}, granularity);
    for (int begin = below(kPositions / 2); begin < kPositions; begin += below(20)) {
      const int end = std::min(begin + 1 + below(16), kPositions);
      semaphore.advance(begin, end);
      std::this_thread::yield();
      for (const std::scoped_lock lock(mutex); begin < end; ++begin) additions[begin].push_back(tile);
    }
    semaphore.finish();
  };
  std::vector<std::jthread> threads;
  for (int tile = kTiles - 1; tile >= 0; --tile) threads.emplace_back(run_tile, tile);
  threads.clear();
  return additions;
}

TEST(DqSemaphore, TilesAddInTheOrderOfTheChainAtAnyGranularity) {
  for (const int granularity : {1, 7, 64, 2 * kPositions}) {
    for (unsigned seed = 0; seed < 20; ++seed) {
      const auto additions = run_chain(granularity, seed);
      EXPECT_TRUE(std::ranges::any_of(additions, [](const auto& tiles) { return tiles.size() > 1; }));
      for (const std::vector<int>& tiles : additions)
        ASSERT_TRUE(std::ranges::is_sorted(tiles)) << "granularity " << granularity << ", seed " << seed;
    }
  }
}

TEST(DqSemaphore, PublishesWholeGranulesOfWhatThePrecedingTileHasCleared) {
  int own = 0;
  int preceding = 250;
  Semaphore semaphore({&own, &preceding}, 100);
  semaphore.advance(64, 128);
  EXPECT_EQ(own, 0);
  semaphore.advance(128, 192);
  EXPECT_EQ(own, 128);
  semaphore.advance(192, 250);
  EXPECT_EQ(own, 128);

  preceding = Semaphore::kEnd;
  semaphore.advance(Semaphore::kEnd - 10, Semaphore::kEnd - 5);
  semaphore.finish();
  EXPECT_EQ(own, Semaphore::kEnd);
}

}  // namespace
}  // namespace braid::plan
