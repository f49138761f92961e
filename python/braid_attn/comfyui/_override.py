"""The ``optimized_attention_override`` of one forward pass."""

from collections import Counter
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor
from torch.nn import functional

from .._attention import attention
from .._interception import count_fallback
from .._torch_compat import TORCH_SDPA, disable_dynamo
from ..compat._slow_cases import slow_call
from ._call import Call, read_call
from ._policy import Policy
from ._routes import Route

Attention = Callable[..., Tensor]

_PATCHED = "torch.nn.functional.scaled_dot_product_attention has been replaced"
_OVERRIDDEN = "another node's attention override does not call the function that it is given"


def pass_on(routes: Counter[Route], reason: str) -> None:
    count_fallback(reason)
    routes[Route("not on Braid", reason)] += 1


class Override:
    """Takes the place of ComfyUI's function, underneath any other override.

    That one may change the mask or the tensors, so it keeps every call. It is given Braid to call in turn.
    """

    def __init__(self, policy: Policy, other: Attention | None, routes: Counter[Route]) -> None:
        self._policy = policy
        self._other = other
        self._routes = routes
        self._was_reached = False

    def __deepcopy__(self, memo: object) -> "Override":
        """Nodes copy ``transformer_options``, which must not copy the model."""
        return self

    # ComfyUI compiles with no guards on transformer_options, so a trace would keep its first step's choices.
    @disable_dynamo
    def __call__(self, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        self._was_reached = False
        if self._other is None:
            out = self._attend(stock, *args, **kwargs)
        else:
            out = self._other(update_wrapper(partial(self._attend, stock), stock), *args, **kwargs)
        if not self._was_reached:
            pass_on(self._routes, _OVERRIDDEN)
        self._policy.end_layer()
        return out

    def _attend(self, stock: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        self._was_reached = True
        is_patched = functional.scaled_dot_product_attention is not TORCH_SDPA
        call = _PATCHED if is_patched else read_call(*args, **kwargs)
        if not isinstance(call, Call):
            pass_on(self._routes, call)
            return stock(*args, **kwargs)
        route, options = self._policy.choose(call)
        if route.how == "exact" and (reason := slow_call(call.as_torch())):
            pass_on(self._routes, reason)
            return stock(*args, **kwargs)
        self._routes[route] += 1
        out: Tensor = attention(call.q, call.k, call.v, scale=call.scale, **options)
        return call.result(out)
