// Orders a head's rows so that similar ones share a block, by recursive bisection of their descriptors.
//
// The arithmetic is in integers, so the order does not depend on how many threads find it.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/hash.h"
#include "ir/sparse.h"
#include "plan/select.h"

namespace braid::plan {

/// A head's first order: the live rows ascending, and then the dead ones. Returns the number of live rows.
template <typename Group>
BRAID_HOST_DEVICE int order_live_first(const sparse::Grouping& side, int head) {
  int* const order = side.order(head);
  int live = side.size;
  if (side.has_masks) {
    live = count_true<Group>(
        side.size, [&](int row) { return is_live(side.masks.from(row, 0), {}); },
        [&](int row, bool lives, int before) {
          order[lives ? before : side.size - 1 - (row - before)] = row;
        });
  } else {
    for (int row = Group::rank(); row < side.size; row += Group::kSize) order[row] = row;
  }
  if (head == 0 && Group::rank() == 0) *side.live = live;
  Group::sync();
  return live;
}

/// The site of a landmark for `head` of one side, among the rows of the `other`, which has live rows.
BRAID_HOST_DEVICE Site landmark_site(const sparse::Grouping& side, const sparse::Grouping& other, int head,
                                     int landmark) {
  const int group = other.heads / side.heads;
  const int other_head = group > 0 ? head * group + landmark % group : head / (side.heads / other.heads);
  return {.row = other.order(other_head)[stratified(landmark, sparse::kLandmarks, *other.live)],
          .head = other_head};
}

BRAID_HOST_DEVICE float finite_or_zero(float value) { return std::isfinite(value) ? value : 0; }

/// Centres a row's scores, and returns the factor that takes them to a descriptor's length. That is 0 if they
/// are all the same, or not all finite. If several threads share the row, `add` and `max` reduce over those.
template <int kCount, typename Add, typename Max>
BRAID_HOST_DEVICE float center_scores(float (&scores)[kCount], Add add, Max max) {
  float mean = 0;
  for (const float score : scores) mean += score * (1.0F / sparse::kLandmarks);
  mean = add(mean);
  float largest = 0;
  for (float& score : scores) largest = fmaxf(largest, fabsf(score -= mean));
  const float shrink = 1 / max(largest);  // Or the squares could overflow.
  float squares = 0;
  for (float& score : scores) {
    score *= shrink;
    squares += score * score;
  }
  return finite_or_zero(sparse::Descriptor::kLength / sqrtf(add(squares)));
}

/// A range of positions in the tree of bisections.
struct Node {
  int first = 0;
  int size = 0;

  /// Nodes are cut between blocks, and then between parts, so only the last of each is ragged.
  [[nodiscard]] BRAID_HOST_DEVICE int cut() const {
    const int unit = size > sparse::kBlockRows ? sparse::kBlockRows : sparse::kPartRows;
    return ceil_div(size, unit) / 2 * unit;
  }

  /// Node `index` of the 2^level in a level. Below a leaf, that is no larger than the leaf.
  [[nodiscard]] BRAID_HOST_DEVICE static Node find(int rows, int level, int index) {
    Node node{0, rows};
    while (level-- > 0) {
      const int cut = node.cut();
      node = (index >> level & 1) == 0 ? Node{node.first, cut} : Node{node.first + cut, node.size - cut};
    }
    return node;
  }

  /// No node in `level` of a tree over at most `rows` is larger.
  [[nodiscard]] static int largest(int rows, int level) {
    int size = round_up(rows, sparse::kBlockRows);
    while (level-- > 0) size -= Node{0, size}.cut();
    return size;
  }
};

/// The integer arithmetic of the power method, which finds a node's direction d from a sample X of its
/// descriptors. It starts from d = the first of them, and repeats t = X d and d = X^T (t - mean t). Both d
/// and the weights t - mean t are kept as int8, and the first weight makes their sum exactly 0.
struct PowerMethod {
  static constexpr int kSamples = 128;
  static constexpr int kIterations = 3;

  /// The rounding errors of all weights then fit in the first.
  static constexpr int kWeightBits = 5;
  static constexpr int kDirectionBits = 7;

  /// The right shift that leaves `bits` bits of some numbers, given the bitwise OR of their magnitudes.
  [[nodiscard]] BRAID_HOST_DEVICE static int shift_for(std::uint32_t magnitudes, int bits) {
#ifdef __CUDA_ARCH__
    return max(32 - __clz(static_cast<int>(magnitudes)) - bits, 0);
#else
    return max_of(static_cast<int>(std::bit_width(magnitudes)) - bits, 0);
#endif
  }

  [[nodiscard]] BRAID_HOST_DEVICE static int shift_to_nearest(int value, int shift) {
    return (value + (1 << shift >> 1)) >> shift;
  }
};

/// Cuts one node of one head at the median along its descriptors' first principal component. Each back end
/// finds that direction and projects the rows on it in its own way.
class Bisection {
 public:
  static constexpr int kKeyBits = 16;

  BRAID_HOST_DEVICE Bisection(const sparse::Grouping& side, int head, int level, int index)
      : node_(head < side.heads ? Node::find(*side.live, level, index) : Node{}),
        is_needed_(node_.size > side.leaf_rows),
        descriptors_(side.descriptors + std::int64_t{head} * side.size),
        projections_(side.projections + std::int64_t{head} * side.size + node_.first),
        order_(side.order(head) + node_.first) {}

  [[nodiscard]] BRAID_HOST_DEVICE bool is_needed() const { return is_needed_; }
  [[nodiscard]] BRAID_HOST_DEVICE int size() const { return node_.size; }
  [[nodiscard]] BRAID_HOST_DEVICE const sparse::Descriptor& descriptor(int row) const {
    return descriptors_[row];
  }

  /// Positions count from the node's first.
  [[nodiscard]] BRAID_HOST_DEVICE int row_at(int position) const { return order_[position]; }

  /// `product` is that of the row's descriptor and the direction, and so within +-2^18.
  BRAID_HOST_DEVICE void set_projection(int position, int row, int product) const {
    projections_[position] = {row, static_cast<std::uint32_t>((product >> 3) + (1 << kKeyBits) / 2)};
  }

  [[nodiscard]] BRAID_HOST_DEVICE int cut() const { return node_.cut(); }
  [[nodiscard]] BRAID_HOST_DEVICE std::uint32_t key_at(int position) const {
    return projections_[position].key;
  }

  /// A stable partition by the projections. The group shares `select`.
  template <typename Group>
  BRAID_HOST_DEVICE void partition(RadixSelect& select) const {
    const auto key_of = [&](int position) { return key_at(position); };
    scatter<Group>(select.find<Group, kKeyBits>(key_of, size(), cut()), {.size = size()});
  }

  /// Some adjacent positions, and how many of those before them have keys below the pivot's and equal to it.
  struct Chunk {
    int first = 0;
    int size = 0;
    int earlier_smaller = 0;
    int earlier_ties = 0;
  };

  /// Moves a chunk's rows to their places in that partition.
  template <typename Group>
  BRAID_HOST_DEVICE void scatter(RadixSelect::Found pivot, Chunk chunk) const {
    enum Kind : std::uint8_t { kSmaller, kTie, kLarger };
    const int cut = node_.cut();
    const int first_ties = cut - pivot.smaller;
    const auto kind_of = [&](sparse::Projection own) {
      if (own.key == pivot.key) return kTie;
      return own.key < pivot.key ? kSmaller : kLarger;
    };
    count_items<Group, 2>(
        chunk.size, [&](int index) { return projections_[chunk.first + index]; }, kind_of,
        [&](int index, sparse::Projection own, const std::array<int, 2>& before) {
          const int ties = chunk.earlier_ties + before[kTie];
          const int earlier_first = chunk.earlier_smaller + before[kSmaller] + min_of(ties, first_ties);
          const bool goes_first = kind_of(own) == kSmaller || (kind_of(own) == kTie && ties < first_ties);
          order_[goes_first ? earlier_first : cut + chunk.first + index - earlier_first] = own.row;
        });
  }

 private:
  Node node_;
  bool is_needed_;
  const sparse::Descriptor* descriptors_;
  sparse::Projection* projections_;
  int* order_;
};

}  // namespace braid::plan
