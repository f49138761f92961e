#include <vector>

#include "cuda/sm80/backward/params.h"
#include "cuda/sm80/shapes.h"

namespace braid::sm80::backward {
namespace {

Shape shape_for(DType dtype, int channels) {
  Shape shape{};
  visit_shape<kHalfShapes, kFloatShapes>(dtype, channels, [&]<typename, Shape kShape>() { shape = kShape; });
  return shape;
}

}  // namespace

bool takes_slices(const Signature& signature) {
  return cuda::widest_dim(signature) > shape_for(signature.dtype, kMaxHeadDim).channels;
}

void run(const Backward& problem, cuda::Queue& queue) {
  const Forward& forward = problem.forward;
  const DType dtype = forward.signature.dtype;
  const int room = forward.softcap > 0 ? kMaxHeadDim : cuda::widest_dim(forward.signature);
  const Shape shape = shape_for(dtype, room);
  const cuda::BackwardLaunch launch = cuda::prepare_backward(
      problem, {shape.step_queries, shape.channels, queue.usable_processors(forward.round.spare_processors)},
      queue);
  if (launch.blocks == 0) return;

  std::vector<RowPair> queries;
  queries.reserve(forward.queries.size());
  for (const QueryOperand& piece : forward.queries)
    queries.push_back({piece.q, problem.results[queries.size()].out});
  std::vector<KeySource> keys;
  keys.reserve(forward.keys.size());
  for (const KeyOperand& piece : forward.keys)
    keys.push_back({{piece.k, piece.v}, {piece.mask, problem.keys[keys.size()]}});

  Params params{launch.params, {queries, queue}, {keys, queue}, problem.query_sums};
  for (; params.first_channel < cuda::widest_dim(forward.signature); params.first_channel += shape.channels) {
    if (params.first_channel > 0) queue.clear(params.claimed, launch.counter_bytes);
    launch_kernel(params, dtype, room, launch.blocks, queue);
  }
}

}  // namespace braid::sm80::backward
