// A warp's own shared memory, for whichever it is doing.
#pragma once

#include "cuda/forward/carry.cuh"
#include "cuda/mask.cuh"
#include "cuda/outbox.cuh"

namespace braid::cuda {

template <typename Element>
union Desk {
  Outbox<Element> outbox;
  BiasSlab slab;
  Ledger ledger;
};

}  // namespace braid::cuda
