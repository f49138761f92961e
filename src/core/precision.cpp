#include "core/precision.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/message.h"
#include "plan/blocks.h"

namespace braid {
namespace {

bool forces_eight_bits() {
  const char* const setting = std::getenv("BRAID_8BIT");
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name.empty() || name == "auto" || name == "always") return name == "always";
  throw InvalidArgument(message("BRAID_8BIT: is '", name, "'; expected auto or always"));
}

/// An 8-bit step is too short to hide the start of a range, which costs what about this many keys save.
constexpr int kKeysPerRange = 64;

std::int64_t count_paying_pairs(const Ranges& mask) {
  std::int64_t pairs = plan::count_pairs(mask, {0, mask.query_count(), 0, mask.key_count()});
  const std::span<const Band> bands = mask.bands();
  for (std::size_t band = 0; band + 1 < bands.size(); ++band) {
    const std::int64_t queries = bands[band + 1].first_query - bands[band].first_query;
    pairs -= queries * std::ssize(mask.ranges_of(band)) * kKeysPerRange;
  }
  return pairs;
}

/// The (query, key) pairs of one head and sample, as far as the host can see the masks.
double count_pairs(const LoweredProblem& problem) {
  const Forward& forward = problem.forward;
  const int queries = total_rows(forward.queries);
  const int keys = total_rows(forward.keys);
  if (problem.sparsity) return problem.sparsity->share * queries * keys;

  Range range{0, keys};
  forward.reach.cut(range, keys - queries);
  Ranges window(keys);
  window.append(queries, {&range, 1});
  std::int64_t pairs = plan::count_pairs(window, {0, queries, 0, keys});
  for (const Ranges& mask : forward.ranges) pairs = std::min(pairs, count_paying_pairs(mask));
  if (forward.blocks)
    pairs =
        std::min(pairs, std::int64_t{queries} * forward.blocks->extent.channels * forward.blocks->key_block);
  return static_cast<double>(pairs);
}

}  // namespace

void check_precision(const Backend& backend, const Forward& forward) {
  const Signature& signature = forward.signature;
  if (signature.precision == Precision::kExact) return;
  const auto refuse = [](const auto&... reason) {
    throw Unsupported(message("precision: '8bit' ", reason..., "; use 'exact'"));
  };
  if (backend.eight_bit_costs(signature) && signature.dtype == DType::kFloat32)
    refuse("takes bfloat16 or float16 on a GPU, and q is float32");
  if (const int widest = signature.widest_dim(); widest > kMaxEightBitHeadDim)
    refuse("takes head dims up to ", kMaxEightBitHeadDim, ", and got ", widest);
  if (forward.segments || forward.softcap > 0) refuse("takes neither segments nor a softcap");
}

Precision choose_precision(const Backend& backend, const LoweredProblem& problem) {
  const Forward& forward = problem.forward;
  const Signature& signature = forward.signature;
  const std::optional<EightBitCosts> costs = backend.eight_bit_costs(signature);

  // Under blocks of 64, the 8-bit kernels would mask most of each step.
  if (signature.precision == Precision::kExact || !costs ||
      (forward.blocks && forward.blocks->has_small_blocks()))
    return Precision::kExact;

  // All rounds of a ring must agree, as they share a carry.
  if (forces_eight_bits() || !forward.round.is_only()) return Precision::kEightBit;
  const double cost = costs->per_call + costs->per_query * total_rows(forward.queries) * signature.heads +
                      costs->per_key * total_rows(forward.keys) * signature.key_heads;
  return count_pairs(problem) * signature.heads > cost ? Precision::kEightBit : Precision::kExact;
}

}  // namespace braid
