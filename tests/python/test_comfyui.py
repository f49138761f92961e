"""ComfyUI's hook and nodes, on a stand-in. `test_comfyui_server.py` runs them in the real one."""

import copy
import dataclasses
import functools
import gc
import logging
import math
import runpy
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

import braid_attn as braid
import reference
from braid_attn.comfyui import NODE_CLASS_MAPPINGS, _override, _policy
from braid_attn.compat import _slow_cases

FOLDER = Path(__file__).parents[2] / "comfyui"
HOOK = "optimized_attention_override"
SIGMAS = torch.tensor([1.0, 0.9, 0.7, 0.4, 0.1, 0.0])
TEXT, ROWS = 5, 29  # The others are the patches of LATENT.
LATENT = torch.zeros(1, 4, 2, 5, 8)
STOCK = "what ComfyUI's function returns"


def stock(*args, **kwargs):
    return STOCK


class Patcher:
    """The part of ComfyUI's ModelPatcher that Braid uses."""

    def __init__(self, architecture="WanModel", **attributes):
        base = type(architecture, (), {"patch_size": 2, **attributes})
        self.diffusion_model = type("Subclass", (base,), {})()
        self.model_options = {"transformer_options": {}}
        self.wrappers = {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.wrappers = copy.deepcopy(self.model_options), dict(self.wrappers)
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = [*self.get_wrappers(kind, key), wrapper]

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def get_wrappers(self, kind, key):
        return self.wrappers.get((kind, key), [])

    def wrapped(self, kind, function):
        for wrapper in [each for key, listed in self.wrappers.items() if key[0] == kind for each in listed]:
            executor = functools.partial(function)
            executor.class_obj = SimpleNamespace(diffusion_model=self.diffusion_model, current_patcher=self)
            function = functools.partial(wrapper, executor)
        return function

    def forward(self, layers, sigma=0.1, function=stock, **options):
        """``layers`` is given the function that a model calls for attention."""

        def apply_model(x, t, c_concat, c_crossattn, control, transformer_options):
            override = transformer_options.get(HOOK)
            attend = function if override is None else functools.partial(override, function)
            return layers(
                functools.partial(attend, transformer_options=transformer_options, _inside_attn_wrapper=True)
            )

        if sigma is not None:
            options |= {
                "sigmas": torch.tensor([sigma]),
                "sample_sigmas": options.get("sample_sigmas", SIGMAS),
            }
        options |= self.model_options["transformer_options"]
        return self.wrapped("apply_model", apply_model)(
            LATENT, None, None, torch.zeros(1, TEXT, 8), None, options
        )

    def attend(self, *args, **kwargs):
        return self.forward(lambda attend: attend(*args, **kwargs))

    @property
    def routes(self):
        [patch] = self.get_wrappers("apply_model", "braid")
        return {str(route): count for route, count in patch.routes.items()}


def on_braid(model=None, **settings):
    [patched] = NODE_CLASS_MAPPINGS["BraidAttention"]().patch(model or Patcher(), **settings)
    return patched


def want_of(q, k, v, **options):
    return reference.attention(q, k, v, **options)[0]


def flat(*tensors):
    return [x.flatten(2) for x in tensors]


def self_attention(*lengths, dim=8, **kwargs):
    return lambda attend: [attend(*torch.randn(3, 1, rows, 2 * dim), 2, **kwargs) for rows in lengths]


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `braid.attention`. Short calls count as long enough to be sparse."""
    spy = mock.Mock(wraps=braid.attention)
    monkeypatch.setattr(_override, "attention", spy)
    monkeypatch.setattr(_policy, "MIN_SPARSE_KEYS", 0)
    return lambda name: [call.kwargs.get(name) for call in spy.call_args_list]


# Layouts and masks.


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize(("key_heads", "keywords"), [(4, {}), (2, {"enable_gqa": True, "scale": 0.1})])
def test_layouts(backend, skip_reshape, skip_output_reshape, key_heads, keywords):
    q, k, v = backend.qkv(2, 19, 33, 4, 16, key_heads=key_heads)
    given = [x.transpose(1, 2).contiguous() for x in (q, k, v)] if skip_reshape else flat(q, k, v)
    out = on_braid().attend(*given, 4, None, None, skip_reshape, skip_output_reshape, **keywords)
    assert out.shape == ((2, 4, 19, 16) if skip_output_reshape else (2, 19, 64))
    assert out.dtype == backend.dtype
    rows_first = out.transpose(1, 2) if skip_output_reshape else out.view(q.shape)
    reference.assert_close(rows_first, want_of(q, k, v, scale=keywords.get("scale")))


def test_only_exact_calls_go_to_torch_where_it_is_faster(monkeypatch):
    monkeypatch.delenv("BRAID_STAND_INS")
    monkeypatch.setattr(_slow_cases, "_is_a", lambda _, hardware: hardware == "GPU")
    monkeypatch.setattr(_policy, "MIN_SPARSE_KEYS", 0)
    model = on_braid(sparse=0.5)
    first_block, later_block = model.forward(self_attention(ROWS, ROWS))
    assert first_block is STOCK
    assert later_block.shape == (1, ROWS, 16)
    assert model.routes == {f"not on Braid: {_slow_cases.SHORT_CALL}": 1, "sparse": 1}


def test_slices_of_one_projection_and_values_with_heads(bf16):
    q, k, v = bf16.randn(2, 19, 3, 4, 16).unbind(2)
    out = on_braid().attend(*flat(q, k), v, heads=4)
    reference.assert_close(out.view(q.shape), want_of(q, k, v))


@pytest.mark.parametrize("is_bool", [False, True])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ((7, 9), (1, 1, 7, 9)),
        ((1, 9), (1, 1, 1, 9)),
        ((3, 7, 9), (3, 1, 7, 9)),
        ((3, 1, 9), (3, 1, 1, 9)),
        ((1, 1, 9), (1, 1, 1, 9)),
        ((3, 1, 1, 9), (3, 1, 1, 9)),
        ((1, 3, 7, 9), (1, 3, 7, 9)),
    ],
)
def test_masks(backend, given, meant, is_bool):
    """With as many heads as samples, one axis could pass for the other."""
    q, k, v = backend.qkv(3, 7, 9, 3, 16)
    visible = backend.rand(*given) < 0.6
    visible[..., 0] = True
    bias = (backend.randn(*given) * (not is_bool)).masked_fill(~visible, torch.finfo(backend.dtype).min)
    out = on_braid().attend(*flat(q, k, v), 3, mask=visible if is_bool else bias)
    reference.assert_close(out.view(q.shape), want_of(q, k, v, bias=bias.view(meant).double()))


def test_gradients_flow_through_an_approximate_model():
    q, k, v = (torch.randn(1, 8192, 1, 4, requires_grad=True) for _ in "qkv")
    model = on_braid(sparse=0.2, precision="8bit")
    out = model.forward(lambda attend: [attend(*flat(q, k, v), 1) for _ in range(2)])[1]
    assert out.grad_fn is not None
    assert "exact: sparse attention has no gradient; 8 bits do not take float32" in model.routes


X = torch.zeros(2, 6, 8)


class Quantised(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((X.double(),) * 3, {}, "float64"),
        ((X, X.half(), X), {}, "differ in dtype"),
        ((X.to("meta"),) * 3, {}, "meta"),
        ((torch.zeros(1, 6, 1280),) * 3, {}, "head dim is above"),
        ((X, X[:, :0], X[:, :0]), {}, "empty"),
        ((X, X[:1], X[:1]), {}, "shapes"),
        ((X, X[..., :4], X[..., :4]), {}, "shapes"),
        ((X, X, X[:, :3]), {}, "shapes"),
        ((X[..., :7],) * 3, {}, "shapes"),
        ((X[0],) * 3, {}, "shapes"),
        ((X,) * 3, {"skip_reshape": True}, "shapes"),
        ((X,) * 3, {"mask": torch.zeros(4, 6, 6)}, "shapes"),
        ((X,) * 3, {"mask": torch.zeros(6)}, "under two axes"),
        ((X,) * 3, {"mask": torch.ones(6, 6, dtype=torch.long)}, "mask's dtype"),
        ((X,) * 3, {"mask": object()}, "plain tensor"),
        ((X.as_subclass(Quantised), X, X), {}, "plain tensor"),
        ((X,) * 3, {"is_causal": True}, "is_causal"),
    ],
)
def test_what_braid_cannot_run_goes_to_comfyui_as_it_came(args, kwargs, reason):
    model, function = on_braid(), mock.Mock()
    before = braid.compat.fallbacks()
    assert (
        model.forward(lambda attend: attend(*args, 2, **kwargs), function=function) is function.return_value
    )
    function.assert_called_once_with(
        *args, 2, **kwargs, transformer_options=mock.ANY, _inside_attn_wrapper=True
    )
    [counted] = [why for why, count in braid.compat.fallbacks().items() if count != before.get(why)]
    assert reason in counted
    assert model.routes == {f"not on Braid: {counted}": 1}


def test_a_replaced_sdpa_keeps_its_calls(monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", stock)
    assert on_braid().attend(X, X, X, 2) is STOCK


# The model node.


def test_the_defaults_are_exact(calls):
    inputs = NODE_CLASS_MAPPINGS["BraidAttention"].INPUT_TYPES()["required"]
    assert all(options["tooltip"] for _, options in inputs.values())
    model = on_braid(**{name: options["default"] for name, (_, options) in inputs.items() if name != "model"})
    model.forward(self_attention(ROWS, ROWS))
    assert model.routes == {"exact": 2}
    assert calls("sparse") == calls("precision") == [None, None]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("precision", "fp8", ValueError),
        *(("sparse", value, ValueError) for value in (0, 15, math.nan)),
        *(("exact_steps", value, ValueError) for value in (-0.1, 4, math.nan)),
        *((name, value, TypeError) for name in ("sparse", "exact_steps") for value in ("0.2", None)),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name}: "):
        on_braid(**{name: value})


def test_only_the_clone_changes_and_a_second_node_replaces_the_first(calls):
    model = Patcher()
    sparse = on_braid(model, sparse=0.2)
    exact = on_braid(sparse)
    assert model.attend(X, X, X, 2) is STOCK
    for each in (exact, sparse):
        each.forward(self_attention(ROWS, ROWS))
    assert calls("sparse") == [None, None, None, 0.2]


@pytest.mark.parametrize("braid_first", [True, False])
def test_another_override_wraps_braid(calls, braid_first):
    def attend_twice(function, q, k, v, heads, **kwargs):
        return function(q, k, v, heads, **kwargs) - function(q, k[:, :3], v[:, :3], heads, **kwargs)

    model = on_braid() if braid_first else Patcher()
    model.model_options["transformer_options"][HOOK] = attend_twice
    q, k, v = torch.randn(3, 1, ROWS, 2, 8)
    out = (model if braid_first else on_braid(model)).attend(*flat(q, k, v), 2)
    want = want_of(q, k, v) - want_of(q, k[:, :3], v[:, :3])
    reference.assert_close(out.view(q.shape), want)


def test_all_calls_that_an_override_makes_for_the_first_block_are_exact(calls):
    model = on_braid(sparse=0.2)
    model.model_options["transformer_options"][HOOK] = lambda f, *a, **k: f(*a, **k) + f(*a, **k)
    model.forward(self_attention(ROWS, ROWS))
    assert calls("sparse") == [None, None, 0.2, 0.2]


def test_an_override_with_a_kernel_of_its_own_keeps_its_calls():
    model = on_braid()
    model.model_options["transformer_options"][HOOK] = lambda *args, **kwargs: "its result"
    assert model.attend(X, X, X, 2) == "its result"
    [route] = model.routes
    assert route.startswith("not on Braid: another node's attention override")


def test_a_copy_of_the_options_shares_the_override():
    options = on_braid().forward(lambda attend: attend.keywords["transformer_options"])
    assert copy.deepcopy(options)[HOOK] is options[HOOK]


def test_a_pass_frees_its_inputs_without_the_collector():
    gc.disable()
    try:
        override = on_braid().forward(
            lambda attend: weakref.ref(attend.keywords["transformer_options"][HOOK])
        )
        assert override() is None
    finally:
        gc.enable()


def test_each_sampling_is_logged(caplog):
    model = on_braid()
    sample = model.wrapped("outer_sample", model.forward)
    with caplog.at_level(logging.INFO, "braid_attn"):
        for layers in (self_attention(ROWS, ROWS), self_attention(ROWS), self_attention()):
            sample(layers)
    lines = [message.splitlines()[1].strip() for message in caplog.messages]
    assert lines[:2] == ["2 x exact", "1 x exact"]
    assert lines[2].startswith("No call reached Braid")


# Which calls are approximate.


@pytest.mark.parametrize(
    ("exact_steps", "sigma", "is_exact"),
    [
        (0.4, 1.2, True),
        (0.4, 0.9, True),
        (0.4, 0.71, True),
        (0.4, 0.700001, False),
        (0.4, 0.0, False),
        (0.41, 0.7, True),
        (0.01, 0.9999, True),
        (0.0, 1.0, False),
        (1.0, 0.0, True),
        (0.2, None, True),
        (0.0, None, False),
    ],
)
def test_the_step_is_read_from_the_schedule(calls, exact_steps, sigma, is_exact):
    on_braid(sparse=0.2, exact_steps=exact_steps).forward(self_attention(ROWS, ROWS), sigma)
    assert calls("sparse") == [None, None if is_exact else 0.2]


def test_a_share_of_whole_steps_is_not_rounded_up(calls):
    model, sigmas = on_braid(sparse=0.2, exact_steps=0.28), torch.linspace(1, 0, 26)  # 0.28 * 25 > 7
    for sigma in sigmas[6:8].tolist():
        model.forward(self_attention(ROWS, ROWS), sigma, sample_sigmas=sigmas)
    assert calls("sparse") == [None, None, None, 0.2]


def test_refiners_cross_attention_and_the_first_block_of_each_pass_are_exact(calls):
    def layers(attend):
        self_attention(TEXT, TEXT, 8, 8, ROWS, ROWS)(attend)
        self_attention(ROWS, attn_precision=torch.float32)(attend)
        self_attention(ROWS, low_precision_attention=False)(attend)
        attend(torch.randn(1, ROWS, 16), *torch.randn(2, 1, TEXT, 16), 2)

    model = on_braid(Patcher("NextDiT"), sparse=0.2)
    for _ in range(2):
        model.forward(layers)
    assert calls("sparse") == 2 * [None, None, None, None, None, 0.2, None, None, None]
    assert model.routes == {
        "exact: text alone": 8,
        "exact: the first block": 2,
        "sparse": 2,
        "exact: the layer asks for full precision": 4,
        "exact: cross-attention": 2,
    }


H3 = SimpleNamespace(seq_len=ROWS, segments=[(0, 5, "text"), (5, 9, "audio"), (9, ROWS, "video")])


@pytest.mark.parametrize(
    ("model", "rows", "want"),
    [
        (Patcher("WanModel"), ROWS, slice(0, 0)),
        (Patcher("Flux"), ROWS + 24, slice(0, TEXT)),
        (Patcher("MMDiT"), ROWS + 8, slice(0, TEXT + 8)),
        (Patcher("AsymmDiTJoint"), ROWS, slice(24, ROWS)),
        (Patcher("HunyuanVideo", patch_size=[1, 2, 2], double_blocks=[object()]), ROWS, slice(0, TEXT)),
        (
            Patcher("HunyuanVideo", double_blocks=[SimpleNamespace(flipped_img_txt=True)]),
            ROWS,
            slice(24, ROWS),
        ),
        (Patcher("MiniMaxH3Model"), ROWS, slice(0, 9)),
        (Patcher("MiniMaxH3Model"), ROWS + 1, None),
        (Patcher("Unknown"), ROWS, None),
    ],
)
def test_text_rows_are_dense_or_else_all_are(calls, model, rows, want):
    on_braid(model, sparse=0.2).forward(self_attention(rows, rows), minimax_h3_layout=H3)
    assert (calls("dense_rows")[1], calls("sparse")[1]) == (want, want and 0.2)


LIVE = torch.arange(ROWS) % 5 != 1


@pytest.mark.parametrize(
    ("mask", "is_key_mask"),
    [
        (LIVE[None, None], True),
        *((torch.where(LIVE, 0, bias)[None], True) for bias in (-1e4, -65504.0, -math.inf)),
        (torch.where(LIVE, 0, -3.0)[None], False),
        (LIVE.float()[None], False),
        (torch.full((1, ROWS), -1e4), False),
        (torch.zeros(1, 1), False),
        (LIVE.expand(ROWS, -1).tril(), False),
    ],
)
def test_only_a_mask_of_whole_keys_is_sparse(calls, mask, is_key_mask):
    on_braid(sparse=0.2).forward(self_attention(ROWS, ROWS, mask=mask))
    if is_key_mask:
        assert calls("sparse")[1] == 0.2
        assert torch.equal(calls("key_mask")[1], LIVE[None])
    else:
        assert calls("sparse")[1] is None
        assert torch.equal(calls("mask")[1][0, 0], mask)


def test_wide_heads_are_not_sparse(calls):
    on_braid(sparse=0.2).forward(self_attention(ROWS, ROWS, dim=160))
    assert calls("sparse") == [None, None]


def test_a_long_call_is_sparse_and_its_text_is_exact(bf16):
    q, k, v = bf16.qkv(1, 8200, 8200, 1, 16, logit_std=3.0)
    live = torch.arange(8200, device=bf16.device)[None] != 3
    bias = torch.where(live, 0, torch.finfo(bf16.dtype).min).to(bf16.dtype)
    model = on_braid(Patcher("Flux"), sparse=0.1)
    exact, sparse = model.forward(lambda attend: [attend(*flat(q, k, v), 1, bias) for _ in range(2)])
    want = braid.attention(q, k, v, key_mask=live, sparse=0.1, dense_rows=slice(TEXT))
    assert torch.equal(sparse, want.flatten(2))
    assert reference.error(sparse[:, :TEXT], exact[:, :TEXT]) < 0.01 < reference.error(sparse, exact)
    model.forward(self_attention(300, 300))
    assert model.routes["exact: sparse attention begins at 8192 rows"] == 1


def test_8_bits_run_after_the_first_block(eight_bit):
    q, k, v = eight_bit.qkv(1, 300, 300, 2, 64)
    model = on_braid(precision="8bit")
    outs = model.forward(lambda attend: [attend(*flat(q, k, v), 2) for _ in range(2)])
    for out, precision in zip(outs, ("exact", "8bit"), strict=True):
        assert torch.equal(out, braid.attention(q, k, v, precision=precision).flatten(2))


def test_8_bits_are_asked_for_only_where_they_run(monkeypatch):
    attention = mock.Mock(side_effect=lambda q, *_, **__: q)
    monkeypatch.setattr(_override, "attention", attention)
    monkeypatch.setattr("braid_attn.compat._sdpa_support._missing_kernel", lambda *_: None)
    model, x = on_braid(precision="8bit"), torch.zeros(1, ROWS, 16)
    model.forward(lambda attend: [attend(each, each, each, 2) for each in (x.half(), x.half(), x)])
    assert [call.kwargs.get("precision") for call in attention.call_args_list] == [None, "8bit", None]
    assert model.routes == {"exact: the first block": 1, "8-bit": 1, "exact: 8 bits do not take float32": 1}


# The node that compares.


@dataclasses.dataclass
class Nodes:
    """ComfyUI's module of that name. Its sampler's result is [0, 2] plus an error for each sparse call."""

    error: float = 0.02

    def KSampler(self):
        return self

    VAEDecode = KSampler

    def sample(self, model, steps, **_):
        for _ in range(steps):
            model.wrapped("outer_sample", model.forward)(self_attention(ROWS, ROWS))
        routes = model.routes if model.get_wrappers("apply_model", "braid") else {}
        return [
            {"samples": torch.tensor([0.0, 2.0]) + (self.error if "sparse" in routes else 0), "by": routes}
        ]

    def decode(self, vae, latent):
        return [latent["samples"] / 20]


@pytest.fixture
def compare(monkeypatch, calls):
    def run(model, baseline="exact", error=0.02, **inputs):
        monkeypatch.setitem(sys.modules, "nodes", Nodes(error))
        shown = NODE_CLASS_MAPPINGS["BraidCompare"]().compare(model, baseline, **{"steps": 1, **inputs})
        assert shown["ui"]["text"] == [shown["result"][2]]
        return shown["result"]

    return run


def test_the_report(compare, monkeypatch):
    clock = mock.Mock(side_effect=[0, 6, 10, 12])
    monkeypatch.setattr("braid_attn.comfyui._compare.time", SimpleNamespace(perf_counter=clock))
    *_, report = compare(on_braid(sparse=0.2), vae=object())
    assert report.splitlines() == [
        "Time in the model: 2.00 s, against 6.00 s with exact attention: 3.00 times the speed",
        "Latents: PSNR 40.0 dB",
        "Pictures: PSNR 60.0 dB",
        "Braid (precision exact, sparse 0.2, exact_steps 0.2) ran attention as follows.",
        "     1 x exact: the first block",
        "     1 x sparse",
    ]


@pytest.mark.parametrize(
    ("sparse", "baseline", "routes"), [(0.2, "exact", {"exact": 2}), (0.2, "stock", {}), (1, "exact", {})]
)
def test_baselines(compare, sparse, baseline, routes):
    _, latent, report = compare(on_braid(sparse=sparse), baseline)
    assert latent["by"] == routes
    assert ("without Braid" in report) == (not routes)


@pytest.mark.parametrize(("error", "verdict"), [(0, "identical"), (math.nan, "a result is not finite")])
def test_results_with_no_psnr(compare, error, verdict):
    assert f"Latents: {verdict}" in compare(on_braid(sparse=0.2), error=error)[2]


def test_bad_comparisons(compare):
    with pytest.raises(ValueError, match=r"^model: is not on Braid"):
        compare(Patcher())
    with pytest.raises(ValueError, match=r"^baseline: "):
        compare(on_braid(), "sage")
    with pytest.raises(ValueError, match="ran no step"):
        compare(on_braid(), steps=0)


def test_the_folder_offers_the_nodes_of_this_version():
    names = runpy.run_path(FOLDER / "__init__.py")
    assert names["NODE_CLASS_MAPPINGS"].keys() == names["NODE_DISPLAY_NAME_MAPPINGS"].keys()
    assert (FOLDER / names["WEB_DIRECTORY"] / "report.js").is_file()
    assert f'\nversion = "{braid.__version__}"\n' in (FOLDER / "pyproject.toml").read_text()
