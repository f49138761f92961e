#include "plan/planner.h"

#include <algorithm>
#include <vector>

namespace braid::plan {
namespace {

/// Enough for the longest tiles to start several waves before the end. With more, the keys of the interleaved
/// heads no longer fit in cache.
constexpr int kInterleavedTilesPerThread = 4;

template <typename Operand>
bool any_has_mask(const std::vector<Operand>& pieces) {
  return std::ranges::any_of(pieces, [](const Operand& piece) { return piece.mask.present(); });
}

bool is_masked(const Forward& problem) {
  return is_uneven(problem) || problem.dense_mask.present() || any_has_mask(problem.queries) ||
         any_has_mask(problem.keys);
}

template <typename Operand>
std::vector<int> starts_of(const std::vector<Operand>& pieces) {
  std::vector<int> starts{0};
  for (const Operand& piece : pieces) starts.push_back(starts.back() + piece.extent.rows);
  return starts;
}

/// Adjacent pieces with no shift share a group. There is always at least one group.
std::vector<ShiftGroup> find_shift_groups(const Forward& problem, std::span<const int> starts) {
  std::vector<ShiftGroup> shift_groups;
  for (int piece = 0; piece < std::ssize(problem.keys); ++piece) {
    const RowTransform& shift = problem.keys[piece].shift;
    if (starts[piece] == starts[piece + 1]) continue;
    if (!shift_groups.empty() && shift_groups.back().shift.is_identity() && shift.is_identity()) {
      shift_groups.back().end = starts[piece + 1];
    } else {
      shift_groups.push_back({piece, starts[piece], starts[piece + 1], shift});
    }
  }
  if (shift_groups.empty()) shift_groups.emplace_back();
  return shift_groups;
}

class Planner {
 public:
  Planner(const Forward& problem, const Tiling& tiling, Memory& memory)
      : problem_(problem),
        tiling_(tiling),
        memory_(memory),
        query_starts_(starts_of(problem.queries)),
        key_starts_(starts_of(problem.keys)),
        prepass_{.plan = {.key_starts = {key_starts_, memory},
                          .shift_groups = {find_shift_groups(problem, key_starts_), memory},
                          .is_unmasked = !is_masked(problem),
                          .dense_mask = problem.dense_mask,
                          .samples = problem.signature.samples,
                          .heads = tiling.side == Side::kKeys ? problem.signature.key_heads
                                                              : problem.signature.heads,
                          .tile_rows = tiling.rows}} {}

  const PlanPrepass& run() {
    if (problem_.blocks) reserve_block_lists(*problem_.blocks);
    if (problem_.segments) {
      reserve_segments(*problem_.segments);
    } else {
      plan_sections();
      plan_ranges();
    }
    if (any_has_mask(problem_.keys) || problem_.dense_mask.present()) reserve_maps();
    prepass_.tiles = std::min(tile_count_, query_starts_.back()) * plan().heads * plan().samples;
    if (problem_.blocks) reserve_order();
    return prepass_;
  }

 private:
  void plan_sections() {
    std::vector<Section> sections;
    for (int piece = 0; piece < std::ssize(problem_.queries); ++piece) {
      const int rows = problem_.queries[piece].extent.rows;
      sections.push_back({{piece, 0, rows}, query_starts_[piece], tile_count_});
      tile_count_ += ceil_div(rows, plan().tile_rows);
    }
    sections.push_back({.first_tile = tile_count_});
    plan().sections = {sections, memory_};
  }

  /// Without a RangeMask there is one band with one range. A window or `causal` adds diagonals to each.
  void plan_ranges() {
    const int query_count = query_starts_.back();
    const int key_count = key_starts_.back();
    std::vector<Band> bands;
    std::vector<Range> ranges;
    int queries = 0;
    for (const Ranges& mask : problem_.ranges) {
      for (const Band& band : mask.bands().first(mask.bands().size() - 1)) {
        bands.push_back({queries + band.first_query, static_cast<int>(ranges.size()) + band.first_range});
      }
      ranges.insert(ranges.end(), mask.ranges().begin(), mask.ranges().end());
      queries += query_count;
    }
    if (problem_.ranges.empty()) {
      bands.emplace_back();
      ranges.push_back({0, key_count});
    }
    bands.push_back({std::max(queries, query_count), static_cast<int>(ranges.size())});
    for (Range& range : ranges) problem_.reach.cut(range, key_count - query_count);
    plan().has_diagonals = std::ranges::any_of(
        ranges, [](const Range& range) { return range.low > -kFar || range.high < kFar; });
    plan().bands = {bands, memory_};
    plan().ranges = {ranges, memory_};
    plan().band_sample_stride = problem_.ranges.size() > 1 ? query_count : 0;
  }

  void reserve_segments(const Segmentation& segments) {
    SegmentPrepass& prepass = prepass_.segments;
    prepass = {segments, query_starts_.back(), key_starts_.back(), problem_.reach};
    const int count = prepass.section_count();
    tile_count_ = count + ceil_div(query_starts_.back(), plan().tile_rows);
    prepass.sections = memory_.allocate_array<Section>(count + 1);
    prepass.bands = memory_.allocate_array<Band>(count + 1);
    prepass.ranges = memory_.allocate_array<Range>(count);
    plan().sections = {prepass.sections, count + 1};
    plan().has_diagonals = problem_.reach.is_limited();
    plan().bands = {prepass.bands, count + 1};
    plan().ranges = {prepass.ranges, count};
  }

  /// `given` is not transposed, even if the rest of the problem is.
  void reserve_block_lists(const BlockIndices& given) {
    const bool transposes = tiling_.side == Side::kKeys;
    BlockLists& lists = plan().blocks;
    lists = {.samples = given.extent.samples,
             .heads = given.extent.heads,
             .head_entries = given.extent.rows * given.extent.channels,
             .query_block = transposes ? given.key_block : given.query_block,
             .key_block = transposes ? given.query_block : given.key_block};
    lists.range.stop = key_starts_.back();
    problem_.reach.cut(lists.range, key_starts_.back() - query_starts_.back());
    lists.head_lists = ceil_div(query_starts_.back(), lists.query_block);
    plan().tile_rows = std::min(tiling_.rows, tiling_.lists * lists.query_block);

    // No allocation is empty, so none is null.
    const std::size_t heads = std::size_t{1} * lists.samples * lists.heads;
    const std::size_t entries = heads * lists.head_entries;
    lists.lists = memory_.allocate_array<BlockList>(heads * lists.head_lists + 1);
    lists.entries = memory_.allocate_array<int>((transposes ? 2 : 1) * entries + 1);
    prepass_.blocks = {
        .given = given,
        .given_key_blocks = transposes ? lists.head_lists : ceil_div(key_starts_.back(), lists.key_block),
        .target = lists,
        .side = tiling_.side,
        .unsorted = lists.entries + entries};
  }

  void reserve_order() {
    if (prepass_.tiles == 0) return;
    plan().order = memory_.allocate_array<int>(std::size_t{2} * prepass_.tiles);
    prepass_.tile_order = {.heads_per_tile = problem_.signature.heads / plan().heads,
                           .keys = plan().order + prepass_.tiles};
  }

  void reserve_maps() {
    const Input& dense = problem_.dense_mask;
    std::vector<Input> key_masks;
    bool by_sample = dense.sample_stride != 0;
    for (const KeyOperand& piece : problem_.keys) {
      key_masks.push_back(piece.mask);
      by_sample = by_sample || piece.mask.sample_stride != 0;
    }
    prepass_.key_masks = {key_masks, memory_};

    KeyMaps& maps = plan().maps;
    maps = {.samples = by_sample ? plan().samples : 1,
            .heads = dense.head_stride != 0 ? problem_.signature.heads : 1,
            .tiles = dense.row_stride != 0 && dense.channel_stride != 0 ? tile_count_ : 1,
            .words = ceil_div(key_starts_.back(), kWordBits) + Bits::kWords};
    const std::int64_t words = maps.count() * maps.words;
    maps.seen = memory_.allocate_array<std::uint32_t>(problem_.has_bias() ? 2 * words : words);
    if (problem_.has_bias()) maps.unbiased = maps.seen + words;
  }

  Plan& plan() { return prepass_.plan; }

  const Forward& problem_;
  Tiling tiling_;
  Memory& memory_;
  std::vector<int> query_starts_;
  std::vector<int> key_starts_;
  int tile_count_ = 0;
  PlanPrepass prepass_;
};

}  // namespace

bool is_uneven(const Forward& problem) {
  const Input& dense = problem.dense_mask;
  return problem.reach.is_limited() || !problem.ranges.empty() || problem.segments || problem.blocks ||
         (dense.row_stride != 0 && dense.channel_stride != 0);
}

PlanPrepass make_plan(const Forward& problem, const Tiling& tiling, int threads, Memory& memory) {
  PlanPrepass prepass = Planner(problem, tiling, memory).run();
  prepass.tile_order.workers = threads;
  if (is_uneven(problem)) prepass.plan.interleaved_tiles = kInterleavedTilesPerThread * threads;
  return prepass;
}

}  // namespace braid::plan
