"""What torch's scaled_dot_product_attention accepts, the stand-ins accept, and what it refuses, they do."""

import random
from collections import Counter

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from braid_attn.compat import fallbacks, record_sdpa, replace_sdpa, scaled_dot_product_attention


def on_this_thread(*arguments, precision="exact", **options):
    with replace_sdpa(precision=precision):
        return torch_sdpa(*arguments, **options)


def in_the_process(*arguments, precision="exact", **options):
    with replace_sdpa(precision=precision, scope="process"):
        return torch_sdpa(*arguments, **options)


STAND_INS = [scaled_dot_product_attention, on_this_thread, in_the_process]
each_stand_in = pytest.mark.parametrize("stand_in", STAND_INS)


class Marked(torch.Tensor):
    pass


def draw_call(draw, device):
    """Each part of a call is now and then odd, or wrong."""

    def mostly(usual, *others, chance=0.06):
        return draw.choice(others) if draw.random() < chance else usual

    def broadcast(shape, chance):
        shape = [mostly(size, 1, 1, 1, 1, 2, 5, chance=chance) for size in shape]
        return shape[mostly(0, 1, 2, chance=chance) :]

    def tensor(shape, dtype):
        order = list(range(len(shape)))
        if len(shape) > 2 and draw.random() < 0.5:
            order[-3:-1] = order[-2], order[-3]
        order = mostly(order, draw.sample(order, len(order)), chance=0.15)
        x = torch.randn([shape[axis] for axis in order], device=device)
        x = x > -0.5 if dtype == torch.bool else x.to(dtype)
        return x.permute([order.index(axis) for axis in range(len(shape))])

    leading = draw.choice([[], [4], [1, 4], [2, 4], [2, 4], [3, 6], [2, 1, 4]])
    queries, keys = (mostly(draw.randint(2, 20), 0, 1, 1) for _ in range(2))
    width = mostly(draw.choice([8, 13, 64]), 1, 640)
    dtype = mostly(draw.choice([torch.float32, torch.bfloat16, torch.float16]), torch.float64, torch.int32)
    options = {"enable_gqa": draw.random() < 0.25}
    of_keys, of_values = list(leading), list(leading)
    if leading and options["enable_gqa"]:
        of_keys[-1] = draw.choice([1, 2, 2, 3])
        of_values[-1] = mostly(of_keys[-1], 1, 2, chance=0.3)
    tensors = [
        tensor([*broadcast(leading, 0.05), queries, width], dtype),
        tensor([*broadcast(of_keys, 0.08), keys, mostly(width, 7, chance=0.02)], dtype),
        tensor([*broadcast(of_values, 0.08), keys, mostly(width, 5, chance=0.2)], mostly(dtype, torch.half)),
    ]
    kind = draw.choice(["none", "none", "causal", "mask", "mask", "bias"])
    if kind == "mask":
        shape = broadcast([*leading, queries, keys], 0.2)[draw.choice([0, 0, 1, 2]) :]
        mask = tensor(shape, mostly(draw.choice([torch.bool, dtype]), torch.float32, torch.half, chance=0.2))
        options["attn_mask"] = mask.requires_grad_(mask.is_floating_point() and draw.random() < 0.15)
    elif kind == "bias":
        options["attn_mask"] = draw.choice([causal_lower_right, causal_upper_left])(queries, mostly(keys, 3))
    options["is_causal"] = mostly(kind == "causal", True, 1, chance=0.04)
    options["dropout_p"] = mostly(0.0, 0, 0.3, 0.3, 2.0)
    if kind != "bias" and not options["is_causal"]:  # torch's causal CPU kernel needs a positive scale.
        options["scale"] = mostly(None, 0.2, 1, 0.0, -0.1, 1e-36, torch.tensor(0.1), chance=0.4)
    return [x.requires_grad_(x.is_floating_point()) for x in tensors], options


def layout_of(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def outcome(function, tensors, options, autocast):
    torch.manual_seed(1)
    try:
        with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=autocast):
            out = function(*tensors, **options)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return error
    inputs = [x for x in (*tensors, options.get("attn_mask")) if type(x) is torch.Tensor and x.requires_grad]
    if not out.requires_grad:
        return [out]
    weights = torch.randn(out.shape, device=out.device).to(out.dtype)
    return [out, *torch.autograd.grad(out, inputs, weights, allow_unused=True, materialize_grads=True)]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@each_stand_in
def test_drawn_calls_end_as_torchs_do(stand_in):
    seen = Counter()
    for seed in range(STAND_INS.index(stand_in), 600, len(STAND_INS)):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        call = *draw_call(draw, "cpu"), draw.random() < 0.1
        want = outcome(torch_sdpa, *call)
        with record_sdpa() as calls:
            got = outcome(stand_in, *call)
        if isinstance(want, Exception):
            assert (type(got), str(got), calls) == (type(want), str(want), []), seed
            seen["refused"] += 1
            continue
        assert not isinstance(got, Exception), (seed, got)
        [(on_braid, *_)] = calls
        seen[on_braid] += 1
        if torch.__version__ >= "2.16":  # In older ones fewer calls have a fused kernel, with its layout.
            assert layout_of(got[0]) == layout_of(want[0]), seed
        bound = max(2e-5, 8 * torch.finfo(want[0].dtype).eps) if on_braid else 0
        for ours, theirs in zip(got, want, strict=True):
            size = max(1.0, theirs.abs().max().item()) if theirs.numel() else 0
            torch.testing.assert_close(ours, theirs, rtol=0, atol=bound * size, msg=f"seed {seed}")
    assert seen[True] > 80
    assert min(seen[False], seen["refused"]) > 15


def test_a_result_that_is_copied_into_the_querys_layout_keeps_its_dtype():
    x = torch.randn(5, 2, 3, 8).permute(1, 2, 0, 3)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = scaled_dot_product_attention(x, x, x), torch_sdpa(x, x, x)
    assert (got.dtype, got.stride()) == (torch.bfloat16, want.stride())


def heads(width=8, **options):
    return torch.randn(1, 2, 5, width, **options)


@each_stand_in
@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (heads, {}, None),
        (heads, {"dropout_p": 0.5}, "dropout_p is not 0"),
        (lambda: heads(640), {}, "a head dim is above 512"),
        (lambda: heads(dtype=torch.float64), {}, "the dtype is torch.float64"),
        (heads, {"attn_mask": torch.ones(5, 5, requires_grad=True)}, None),
        (lambda: heads().as_subclass(Marked), {}, "a tensor is a Marked"),
        (heads, {"precision": "8bit"}, "8 bits do not take float32"),
        (lambda: heads(160).half(), {"precision": "8bit"}, "8 bits take head dims up to 128"),
        (lambda: heads().half().requires_grad_(), {"precision": "8bit"}, "8 bits have no gradient"),
        (
            lambda: heads().half(),
            {"precision": "8bit", "attn_mask": torch.ones(5, 5, requires_grad=True)},
            "8 bits have no gradient",
        ),
    ],
)
def test_a_call_says_where_it_went_and_why(stand_in, make, options, reason):
    x, before = make(), Counter(fallbacks())
    with record_sdpa() as calls:
        out = stand_in(x, x, x, **options)
    stand_in(heads(), heads(), heads())
    assert type(out) is type(x)
    assert calls == [(reason is None, reason, x.shape, x.shape)]
    assert Counter(fallbacks()) - before == ({reason: 1} if reason else {})


def test_a_device_without_a_kernel_is_left_to_torch():
    x = heads().bfloat16()
    with record_sdpa() as calls:
        assert scaled_dot_product_attention(*[x.to("meta")] * 3).is_meta
    assert calls[0].reason == "the device is meta"


def test_a_call_that_passes_several_stand_ins_counts_once():
    x = heads(dtype=torch.float64)
    with replace_sdpa(scope="process"), replace_sdpa(), record_sdpa() as calls:
        scaled_dot_product_attention(x, x, x)
        scaled_dot_product_attention(*[x.float()] * 3, precision="8bit")
    assert [call.on_braid for call in calls] == [False, True]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@each_stand_in
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(stand_in, layout):
    x = torch.nested.nested_tensor([torch.randn(3, 2, 8), torch.randn(5, 2, 8)], layout=layout).transpose(
        1, 2
    )
    x = x.contiguous() if layout == torch.strided else x
    torch.testing.assert_close(stand_in(x, x, x).unbind(), torch_sdpa(x, x, x).unbind())


def second_derivative(attend, x):
    with sdpa_kernel(SDPBackend.MATH):
        [first] = torch.autograd.grad(attend(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def mapped(attend, x):
    return torch.vmap(attend)(torch.stack([x, -x]))


def forward_mode(attend, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@each_stand_in
@pytest.mark.parametrize(
    "transform",
    [
        second_derivative,
        lambda attend, x: torch.func.jvp(torch.func.grad(lambda y: attend(y).square().sum()), (x,), (x,)),
        pytest.param(
            lambda attend, x: torch.jit.trace(attend, x, check_trace=False)(-x),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch has no TorchScript"),
        ),
    ],
)
def test_transforms_that_only_torch_has(stand_in, transform):
    x = heads()  # With narrower values, torch takes its MATH backend, which has all derivatives.
    want = transform(lambda y: torch_sdpa(y, y, y[..., :4]), x)
    torch.testing.assert_close(transform(lambda y: stand_in(y, y, y[..., :4]), x), want, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@each_stand_in
@pytest.mark.parametrize(
    "transform",
    [
        forward_mode,
        lambda attend, x: torch.func.jvp(attend, (x,), (x.cos(),)),
        lambda attend, x: torch.func.grad(lambda y: attend(y).square().sum())(x),
        mapped,
    ],
)
def test_transforms_that_braid_has(stand_in, transform):
    x = heads()
    want = transform(lambda y: torch_sdpa(y, y, y[..., :4]), x)
    with record_sdpa() as calls:
        torch.testing.assert_close(transform(lambda y: stand_in(y, y, y[..., :4]), x), want)
    is_seen = (stand_in, transform) != (in_the_process, mapped)  # vmap decomposes torch's op first.
    assert [call.on_braid for call in calls] == [True] * is_seen


def test_8_bits_see_the_need_for_a_gradient_through_vmap():
    def attend(y):
        return scaled_dot_product_attention(y, y, y[..., :4], precision="8bit")

    with record_sdpa() as calls:
        torch.vmap(attend)(heads().half()[None].requires_grad_())
    assert [call.reason for call in calls] == ["8 bits have no gradient"]


@each_stand_in
def test_8_bits_leave_forward_mode_to_torch(stand_in):
    with record_sdpa() as calls:
        forward_mode(lambda y: stand_in(y, y, y[..., :4], precision="8bit"), heads().half())
    assert [call.reason for call in calls] == ["8 bits have no gradient"]


@pytest.mark.parametrize(
    ("backends", "set_priority", "on_braid"),
    [
        ([SDPBackend.MATH], False, False),
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], True, False),
        ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], False, True),
        ([SDPBackend.FLASH_ATTENTION], True, True),
    ],
)
def test_only_the_choice_of_math_is_left_to_torch(backends, set_priority, on_braid):
    with sdpa_kernel(backends, set_priority=set_priority), record_sdpa() as calls:
        scaled_dot_product_attention(heads(), heads(), heads())
    assert [call.on_braid for call in calls] == [on_braid]


def test_a_trace_takes_the_same_paths():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            plain = scaled_dot_product_attention(x, x, x)
        wide = scaled_dot_product_attention(*[x.double()] * 3)
        return plain, wide, scaled_dot_product_attention(x, x, x, x[0, 0, :, :1] > 0, scale=0.2)

    x = torch.randn(2, 5, 3, 8).transpose(1, 2)
    with record_sdpa() as calls:
        got = torch.compile(attend, fullgraph=True, dynamic=True, backend="eager")(x)
    assert [call.on_braid for call in calls[-3:]] == [False, False, True]
    torch.testing.assert_close(got, attend(x), rtol=0, atol=0)
