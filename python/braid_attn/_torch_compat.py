"""Every private name of torch's that Braid uses. Check these first on a new version of torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.compiler.config
from torch import _C, _compile
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad, profiler
from torch.fx import _pytree as _fx_pytree
from torch.nn import Module
from torch.utils import _pytree

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Function = TypeVar("Function", bound=Callable[..., Any])

COMPILED_CHILD = "_orig_mod"  # Where the wrapper that torch.compile returns keeps its module.
# In the ``vars`` of a module.
MODULES_KEY, PARAMETERS_KEY, BUFFERS_KEY = "_modules", "_parameters", "_buffers"
FORWARD_HOOKS_KEYS = "_forward_pre_hooks", "_forward_hooks"
HOOKS_KEYS = *FORWARD_HOOKS_KEYS, "_backward_pre_hooks", "_backward_hooks"
FSDP_MARKS = "_fsdp_flattened", "_is_flat_param"  # In the ``vars`` of a parameter that holds a shard.
TORCH_SDPA = _C._nn.scaled_dot_product_attention  # Whatever has replaced its public name.
TRACED_CHECKPOINT = tag_activation_checkpoint  # What Dynamo makes of torch.utils.checkpoint.

OpOverload = torch._ops.OpOverload
DispatchKeySet = _C.DispatchKeySet
below_autograd = _C._AutoDispatchBelowAutograd
are_function_transforms_active = _C._are_functorch_transforms_active
outside_function_modes = _C.DisableTorchFunction
outside_function_transforms = _C._DisableFuncTorch
unwrap_if_dead = _C._functorch.unwrap_if_dead  # A tensor made within a transform stays wrapped after it.
is_mapped = _C._functorch.is_batchedtensor
is_mapped_by_autograd = _C._functorch.is_legacy_batchedtensor  # For ``is_grads_batched`` and ``vectorize``.
has_amx = torch.cpu._is_amx_tile_supported
is_any_autocast_enabled = _C._is_any_autocast_enabled
current_raw_stream = getattr(_C, "_cuda_getCurrentRawStream", None)  # A build without CUDA lacks it.
pytree = _pytree
register_pytree_flatten_spec = _fx_pytree.register_pytree_flatten_spec
global_forward_pre_hooks = torch.nn.modules.module._global_forward_pre_hooks
set_deterministic_algorithms = _C._set_deterministic_algorithms  # The public one imports the compiler.
disable_dynamo = _compile._disable_dynamo  # It imports the compiler only when the function is called.
sdpa_priority_order = getattr(_C, "_get_sdp_priority_order", list)  # torch 2.6 may not say.
current_autograd_node = _C._current_autograd_node
addmm_activation = torch._addmm_activation  # On a GPU, its GELU is the tanh form.
autograd_nodes_made = _C._autograd._get_sequence_nr  # On this thread, with or without gradients.

_top_saved_tensor_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
_add_batch_dim, _remove_batch_dim = attrgetter("_add_batch_dim", "_remove_batch_dim")(torch)
is_jit_tracing = getattr(_C, "_is_tracing", lambda: False)  # torch is retiring TorchScript.


# The dispatcher and autograd.


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def derivative_levels() -> int:
    """How many differentiating transforms of ``torch.func`` are active. A ``dual_level`` counts as one."""
    kinds = _C._functorch.TransformType
    active = [level.key() for level in _C._functorch.get_interpreter_stack() or ()]
    return active.count(kinds.Grad) + max(active.count(kinds.Jvp), is_forward_mode())


def at_each_level(x: torch.Tensor) -> list[torch.Tensor]:
    """``x`` and all that ``torch.func`` has wrapped in it. Each has its own ``requires_grad`` and tangent."""
    levels = [x]
    while not torch.compiler.is_dynamo_compiling() and _C._functorch.is_functorch_wrapped_tensor(levels[-1]):
        levels.append(_C._functorch.get_unwrapped(levels[-1]))
    return levels


def applier_at_one_level(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` for an op's autograd kernel, which ``torch.func`` runs once at each level."""
    rules = {name: vars(function)[name] for name in ("forward", "backward")}
    single: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), rules)

    def apply(*arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return single.apply(*arguments)

    return apply


def _under_autograds_vmap(op: OpOverload, rule: Callable[..., Any], keys: DispatchKeySet, *given: Any) -> Any:
    """Applies a rule for ``torch.vmap`` under the older form that autograd uses, whose first level is 1."""

    def axis_of(x: object) -> int | None:
        return 0 if isinstance(x, torch.Tensor) and is_mapped_by_autograd(x) else None

    axes = _pytree.tree_map(axis_of, given)
    arguments = _pytree.tree_map(lambda x: x if axis_of(x) is None else _remove_batch_dim(x, 1, 1, 0), given)
    pairs = zip(_pytree.tree_leaves(arguments), _pytree.tree_leaves(axes), strict=True)
    mapped = [x for x, axis in pairs if axis is not None]
    if not mapped:
        return op.redispatch(keys - DispatchKeySet(_C._dispatch_key_parse("VmapMode")), *given)
    if any(map(is_mapped_by_autograd, mapped)):
        raise NotImplementedError("is_grads_batched: is nested; use torch.vmap")
    results, axis = rule(SimpleNamespace(batch_size=len(mapped[0])), axes, *arguments)
    return _pytree.tree_map(lambda x: _add_batch_dim(x, axis, 1), results)


def register_vmap(op: OpOverload, rule: Callable[..., Any], library: torch.library.Library) -> None:
    """As ``torch.library.register_vmap``, for a rule that gives one axis for all results.

    It also holds under autograd's own vmap, and if only the tensors in an optional list are mapped. The
    dispatcher does not look into such a list for its keys.
    """

    def is_mapped_now(x: object) -> bool:
        return (
            isinstance(x, torch.Tensor)
            and is_mapped(x)
            and _C._functorch.maybe_get_level(x) == _C._functorch.current_level()
        )

    def find_keys(keys: DispatchKeySet, *arguments: Any) -> Any:
        if any(map(is_mapped_now, _pytree.tree_leaves(arguments))):
            return op.redispatch(DispatchKeySet(_C.DispatchKey.FuncTorchBatched), *arguments)
        return op.redispatch(keys - DispatchKeySet(_C.DispatchKey.FuncTorchVmapMode), *arguments)

    torch.library.register_vmap(op, rule, lib=library)
    library.impl(op, find_keys, "FuncTorchVmapMode", with_keyset=True)
    library.impl(op, partial(_under_autograds_vmap, op, rule), "VmapMode", with_keyset=True)


def run_for_lower_levels(run: Callable[..., Any], *arguments: Any) -> Any:
    """A ``Function.forward`` turns off both modes of autograd, which the outer transforms may need."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return run(*arguments)


def are_ops_observed() -> bool:
    """Whether anything in torch would see an op pass, whatever its arguments."""
    return bool(
        forward_ad._current_level >= 0
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or is_jit_tracing()
        or _C._autograd._profiler_enabled()
        or profiler._is_profiler_enabled  # It may have been started on another thread.
    )


def function_modes() -> list[object]:
    count = _C._len_torch_function_stack()
    return [_C._get_function_stack_at(index) for index in range(count)] if count else []


def remove_function_mode(mode: object) -> None:
    """From wherever it is in this thread's stack, if it is there."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(modes):
        if other is not mode:
            _C._push_on_torch_function_stack(other)


def dispatch_modes() -> list[object]:
    count = _C._len_torch_dispatch_stack()
    return [_C._get_dispatch_stack_at(index) for index in range(count)] if count else []


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def redispatch_below_autograd(op: OpOverload, keys: DispatchKeySet, *arguments: Any) -> Any:
    with below_autograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *arguments)


def override_kernel(op: OpOverload, kernel: Callable[..., Any], keys: Sequence[str]) -> Callable[[], None]:
    """Registers a kernel for one of torch's own ops, and returns the function that removes it."""
    library = torch.library.Library(op.namespace, "IMPL")
    for key in keys:
        library.impl(op, kernel, key)
    op._dispatch_cache.clear()  # Tracers look kernels up there.

    def remove() -> None:
        library._destroy()
        op._dispatch_cache.clear()

    return remove


def number_of(node: Any) -> int:
    """What `autograd_nodes_made` was when this node was made."""
    return int(node._sequence_nr())


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """How often each has been written in place."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:  # torch counts no writes to what was made in inference mode.
        return [0 if x.is_inference() else x._version for x in tensors]


def unowned_alias(x: torch.Tensor) -> torch.Tensor:
    """A view that does not keep the memory alive. The caller must know that it is still there."""
    whole = x.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(whole.data_ptr(), x.device, whole.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def has_saved_tensor_hooks() -> bool:
    """Always False before torch 2.8, which cannot say."""
    return _top_saved_tensor_hooks(True) is not None


def may_have_saved_tensor_hooks() -> bool:
    can_say = hasattr(_C._autograd, "_top_saved_tensors_default_hooks")
    return has_saved_tensor_hooks() if can_say else torch.is_grad_enabled()


def has_values(x: torch.Tensor) -> bool:
    """False for meta tensors, and for the fake ones that stand in while a graph is traced."""
    return not (x.is_meta or is_fake(x))


# The compiler.


def call_before_each_run(function: Callable[..., bool], items: Any, flag: bool) -> None:
    """While Dynamo traces, makes a guard of ``function(items, flag)``. Compiled code runs no other Python.

    If that code makes the list of ``items`` itself, the guard gets a new one, with None for each item that
    the code makes too.
    """
    from torch._dynamo.comptime import comptime  # Importing the compiler takes a second.

    comptime(_install_guard)


def _install_guard(tracer: Any) -> None:
    function, items, flag = (
        tracer.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "items", "flag")
    )
    callback, value = function.get_function(), flag.as_python_constant()
    if items.source is None and not hasattr(items, "items"):  # It is another kind of object, and a new one.
        return
    is_given = items.source is not None
    sources = [items.source] if is_given else [item.source for item in items.items]

    def add(builder: Any, _: Any) -> None:
        texts = ["None" if source is None else builder.arg_ref(source.make_guard(add)) for source in sources]
        code = [f"braid_guard({texts[0] if is_given else '[' + ', '.join(texts) + ']'}, {value})"]
        names = {**torch._dynamo.guards._get_closure_vars(), "braid_guard": callback}
        builder.add_python_lambda_leaf_guard_to_root(code, code, names)

    torch._dynamo.guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(add))


def allow_modes_in_subgraphs() -> None:
    """While Dynamo traces, lets a torch function mode begin and end within a checkpoint.

    Dynamo takes a trace's first change of the mode stack for a side effect, even if the change is undone.
    """
    from torch._dynamo.comptime import comptime

    comptime(_track_mode_stack)


def _track_mode_stack(_: Any) -> None:
    tracer = _current_tracer()
    effects = vars(tracer.output.side_effects)
    effects["check_allowed_side_effect"] = lambda _: True
    try:
        torch._dynamo.variables.torch_function.TorchFunctionModeStackVariable.register_mutation(tracer)
    finally:
        del effects["check_allowed_side_effect"]


def constant_in_graphs(function: Function) -> Function:
    """As ``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_in_graphs
def is_exporting() -> bool:
    """Dynamo 2.11 takes torch's function to be true in every trace. torch 2.6 lacks it."""
    return getattr(torch.compiler, "is_exporting", bool)()


def holds_for_all_sizes(condition: bool | torch.SymBool) -> bool:
    """For a condition on sizes that may be symbolic. It adds no guard, so no graph is compiled again."""
    if isinstance(condition, bool) and not torch.compiler.is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def recompile_with_tag(tag: str) -> Callable[[], None]:
    """Drops compiled code, and adds the tag to the keys of the compiler's caches on disk, on all threads.

    Returns the function that drops compiled code again and removes the tag. An assignment to the setting
    would hold on one thread only. torch 2.6 lacks the setting, and caches graphs only once they are lowered.
    """
    config: Any = torch.compiler.config
    entry = config._config.get("cache_key_tag")
    before = entry and entry.env_value_force

    def force(value: Any) -> None:
        if entry is not None:
            entry.env_value_force = value
        if "torch._dynamo" in sys.modules:
            torch._dynamo.reset_code_caches()

    force(getattr(config, "cache_key_tag", "") + tag)
    return partial(force, before)


def keep_in_order(op: OpOverload) -> None:
    """The compiler will neither drop a call of it nor swap two."""
    _register_effectful_op(op, _EffectType.ORDERED)


def mark_dynamic(x: Any, axis: int) -> None:
    """As ``torch._dynamo.maybe_mark_dynamic`` does, without the seconds that importing it takes."""
    x._dynamo_weak_dynamic_indices = {axis}


def trace_must_be_one_graph() -> bool:
    """Whether Dynamo's current trace forbids graph breaks."""
    return _must_be_one_graph(_current_tracer())


def on_trace_failure(report: Callable[[BaseException], None]) -> None:
    """Reports the error that the trace under way ends in, unless Dynamo will then run the code eagerly.

    Only a trace's first ``report`` counts, and an export has none.
    """
    tracer = _current_tracer()
    is_first = all(
        getattr(hook, "func", None) is not _report_if_fatal for hook in tracer.output.cleanup_hooks
    )
    if is_first and not tracer.export:
        tracer.output.add_cleanup_hook(partial(_report_if_fatal, tracer, report))


def _current_tracer() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def _must_be_one_graph(tracer: Any) -> bool:
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


def _report_if_fatal(tracer: Any, report: Callable[[BaseException], None]) -> None:
    """Runs as a trace ends, while its exception, if it has one, is still being raised."""
    error, kinds = sys.exc_info()[1], torch._dynamo.exc
    if error is None or tracer.output.should_exit or isinstance(error, kinds.RestartAnalysis):
        return
    is_from_an_op = isinstance(error, kinds.TorchRuntimeError) and not torch._dynamo.config.suppress_errors
    if is_from_an_op or _must_be_one_graph(tracer):
        report(error)


def set_recompile_limit(count: int) -> None:
    torch._dynamo.config.cache_size_limit = count


def keeping_saved_tensors() -> Any:
    """A context in which compiled code may be differentiated more than once."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


# Modules.


def modules_in(module: Module) -> dict[str, Module | None]:
    return module._modules


def parameters_of(module: Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def forward_hooks_of(module: Module) -> Any:
    return module._forward_hooks


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def global_hooks() -> list[Callable[..., Any]]:
    """Those that every module runs."""
    hooks = torch.nn.modules.module
    return [
        *hooks._global_forward_hooks.values(),
        *hooks._global_forward_pre_hooks.values(),
        *hooks._global_backward_hooks.values(),
        *hooks._global_backward_pre_hooks.values(),
    ]


def convolution_of(module: Module) -> Any:
    """The function that a convolution's ``forward`` calls. Libraries replace it to change the padding."""
    return getattr(module._conv_forward, "__func__", None)


def is_compiled(module: Module) -> bool:
    """By ``module.compile()``."""
    return module._compiled_call_impl is not None


# Process groups.


def _c10d() -> Any:
    return torch.distributed.distributed_c10d  # A build without distributed support lacks it.


def group_named(name: Any) -> ProcessGroup | None:
    return None if name is None else _c10d()._resolve_process_group(name)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def store_of(group: ProcessGroup, prefix: str) -> Any:
    return _c10d().PrefixStore(prefix, _c10d()._get_process_group_store(group))


def timeout_of(group: Any) -> timedelta:
    timeout: timedelta = backend_of(group, group._device_types[0]).options._timeout
    return timeout


def start_coalescing(group: Any, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> Any:
    return group._end_coalescing(device)
