"""Applies plans to models."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.distributed as dist

from .._checks import require_integer
from .._pipeline import named_models
from ..distributed._communicator import Mesh, new_mesh
from ..distributed._header import agree
from ..distributed._request import require_no_ring, require_transport
from ._attachment import Attachment, Targets
from ._enable import layers_with_processors
from ._forward import route_forward_through_hooks
from ._fused_registry import fused_processor_for
from ._layer import adopt, stock_class_of
from ._plan import Plan
from ._plans import plan_for, planned_classes
from ._sharding import SHARDING_ATTRIBUTE, Sharding
from ._sparsity import sparsity_of


def _apply_plan(model: torch.nn.Module, plan: Plan, targets: Targets, sharding: Sharding) -> None:
    for layer in layers_with_processors(model):
        if (fused := fused_processor_for(layer.processor)) is not None:
            layer.processor = fused
            adopt(layer, with_processor=True)
    setattr(model, SHARDING_ATTRIBUTE, sharding)
    Attachment(stock_class_of(model), plan, sharding).install(model, targets)
    route_forward_through_hooks(model)


def _is_parallelized(model: torch.nn.Module, *settings: object) -> bool:
    sharding = vars(model).get(SHARDING_ATTRIBUTE)
    if sharding is None:
        return False
    present = sharding.mesh.ring.size, sharding.mesh.ulysses.size, sharding.transport
    if present != settings:
        raise ValueError(
            f"model: {type(model).__name__} is already parallelized with ring, ulysses and transport "
            f"{present}; expected the same again, not {settings}"
        )
    return True


def parallelize(
    model: Any, *, ring: int = 1, ulysses: int = 1, transport: Literal["exact", "8bit"] = "exact"
) -> None:
    """Divides the rows of ``model`` among ``ring * ulysses`` ranks. Every rank must call it.

    Each rank then passes the same whole inputs, and gets the whole output. If all ranks take the same loss,
    each gets one device's gradients of the inputs. Those of the weights must be averaged over the ranks, as
    ``DistributedDataParallel`` does. Adapters, wrappers and blocks may be added or removed before or after.

    Args:
        model: A diffusers model, or a pipeline. Its models that have no plan run whole on every rank.
        ring, ulysses: Their product must divide the size of the default process group. Each group of that
            many consecutive ranks works on inputs of its own. A Ulysses group has consecutive ranks too.
        transport: As for `braid.distributed.joint_attention`.

    Raises:
        NotImplementedError: If there is no plan, or it does not fit the model, which is then left as it was.
    """
    ring, ulysses = require_integer("ring", ring), require_integer("ulysses", ulysses)
    modules = (each for root in named_models(model) for each in root.modules())  # A model may be wrapped.
    planned = {module: plan for module in modules if (plan := plan_for(module)) is not None}
    if not planned:
        raise NotImplementedError(
            f"model: {type(model).__name__} has no plan; expected one of {', '.join(planned_classes())}, "
            "a model with a _cp_plan, or a class given to register_plan"
        )
    found = {  # No model changes until it is known that all can.
        each: Targets.of(each, plan)
        for each, plan in planned.items()
        if not _is_parallelized(each, ring, ulysses, transport)
    }

    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if ranks > 1:
        given = {
            "ring: the value": ring,
            "ulysses: the value": ulysses,
            "transport: the value": str(transport),
        }
        agree(Mesh.of(dist.group.WORLD, None), "parallelize", given)
    if min(ring, ulysses) < 1 or ranks % (ring * ulysses) != 0:
        hint = "" if dist.is_initialized() else "; start with torchrun, and call init_process_group first"
        raise ValueError(
            f"ring, ulysses: got {ring} and {ulysses}; expected positive numbers whose product divides the "
            f"number of ranks, {ranks}{hint}"
        )
    if any(sparsity_of(layer) for targets in found.values() for layer in targets.attention):
        require_no_ring("sparse", ring)
    mesh = new_mesh(ring, ulysses) if ranks > 1 else Mesh.of(None, None)
    require_transport(transport, mesh)
    for each, targets in found.items():
        _apply_plan(each, planned[each], targets, Sharding(mesh, transport))
