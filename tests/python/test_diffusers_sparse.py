"""Which layers, rows and steps `enable` makes sparse.

Calls with so few keys run exactly, so most of these tests look at what the op is asked for.
"""

import copy
import gc
import pickle
import types
import weakref
from functools import partial

import diffusers
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import all_models
import other_models
import test_pipelines
import tiny_models
from braid_attn._measure import ATTENTION_OPS
from braid_attn._ops.problem import Problem
from braid_attn.diffusers import disable, enable, exact
from reference import error
from test_diffusers_working_programs import with_fallbacks


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def problems_in(run):
    """Those in 8 bits run exactly, so this works on any device."""
    found = []

    class Spy(TorchFunctionMode):
        __module__ = "braid_attn.tests"  # Layers leave their attention to the modes of other packages.

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in ATTENTION_OPS:
                found.append(Problem(*args))
                args = found[-1]._replace(precision="exact")
            return function(*args, **(kwargs or {}))

    with Spy():
        run()
    return found


def shares_in(run):
    return [problem.sparse for problem in problems_in(run)]


def dense_queries(problem):
    """Numbered through all the streams."""
    rows, bounds, start = [], iter(problem.dense_rows or ()), 0
    for q, first, last in zip(problem.q, bounds, bounds, strict=False):
        rows += range(start, start + q.shape[1])[first:last]
        start += q.shape[1]
    return rows


def from_recipe(name, **config):
    kind, recipe = getattr(diffusers, name), all_models.RECIPES[name].with_config(**config)
    return tiny_models.Subject(tiny_models.randomised(recipe.build(kind)), recipe.inputs(kind))


def mochi():
    subject = from_recipe("MochiTransformer3DModel")
    subject.inputs["encoder_attention_mask"][0, 3:] = False
    return subject


def auraflow():
    return from_recipe("AuraFlowTransformer2DModel")


# Layers and rows.


@pytest.mark.parametrize(
    ("make", "is_sparse", "text"),
    [
        (tiny_models.flux, "011", range(7)),
        (tiny_models.flux_with_a_mask_and_hints, "011", range(7)),
        (tiny_models.nunchaku_flux, "011", range(7)),
        (other_models.flux2, "0111", range(7)),
        (tiny_models.qwen_image, "01", range(7)),
        (tiny_models.z_image, "000001", range(64, 128)),
        (tiny_models.wan, "0010", []),
        (tiny_models.hunyuan_video, "0011", range(35, 42)),
        (other_models.hunyuan_video_15, "001", range(30, 47)),
        (tiny_models.minimax_h3, "001", range(7)),
        (other_models.sd35, "001", range(16, 23)),
        (other_models.cogvideox, "01", range(7)),
        (other_models.ltx_video, "0010", []),
        (other_models.dit, "01", []),
        (mochi, "00011", range(32, 35)),
        (auraflow, "01", range(15)),
    ],
)
def test_a_number_leaves_the_first_block_cross_attention_and_text_exact(make, is_sparse, text):
    subject = make()
    enable(subject.model)
    want = subject()
    report = enable(subject.model, sparse=0.15, dense_steps=0)
    problems, counts = with_fallbacks(lambda: problems_in(subject))
    assert [problem.sparse for problem in problems] == [0.15 if flag == "1" else None for flag in is_sparse]
    assert all(dense_queries(problem) == list(text) for problem in problems if problem.sparse)
    assert not counts
    assert error(subject(), want) < 1e-5
    notes = (report.fused | report.plain).values()
    assert all(note.endswith("; sparse at 0.15") or "; exact, since it " in note for note in notes)


def test_the_report_says_what_stays_exact():
    pipeline, _ = test_pipelines.built(test_pipelines.wan)
    assert str(enable(pipeline, sparse=0.15)).splitlines() == [
        "Fused: 4",
        "  transformer.blocks.0.attn1: in place of WanAttnProcessor; exact, since it is in the first block",
        "  transformer.blocks.*.attn2 x 2: in place of WanAttnProcessor; exact, since it is cross-attention",
        "  transformer.blocks.1.attn1: in place of WanAttnProcessor; sparse at 0.15",
        "Plain: 2",
        *(
            f"  vae.{half}.mid_block.attentions.*: it attends without a processor; "
            "exact, since it is not in a denoiser"
            for half in ("encoder", "decoder")
        ),
    ]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (other_models.lumina2, "it is not known which of its rows are text"),
        (lambda: from_recipe("DiTTransformer2DModel", attention_head_dim=160), "its head dim is above 128"),
    ],
)
def test_a_layer_that_cannot_be_sparse_stays_exact(make, reason):
    subject = make()
    report = enable(subject.model, sparse={"*": 0.15}, dense_steps=0)
    assert {note.partition("; ")[2] for note in report.plain.values()} == {f"exact, since {reason}"}
    assert set(shares_in(subject)) == {None}


@pytest.mark.parametrize(
    "name",
    [
        "FluxMultiControlNetModel",
        "HiDreamImageTransformer2DModel",
        "NucleusMoEImageTransformer2DModel",
        "PRXTransformer2DModel",
    ],
)
def test_the_report_calls_sparse_only_the_layers_that_are(name):
    if not hasattr(diffusers, name):
        pytest.skip("this diffusers lacks it")
    model, run = all_models.runnable(name)
    report = enable(model, sparse={"*": 0.15}, dense_steps=0)
    notes = [*report.fused.values(), *report.plain.values()]
    assert shares_in(run).count(0.15) == sum(note.endswith("sparse at 0.15") for note in notes)


def test_a_dict_goes_by_path_and_none_keeps():
    subject = tiny_models.flux()
    for sparse, shares in [
        ({"*": 0.1, "single*": 0.3}, [0.1, 0.1, 0.3]),
        (None, [0.1, 0.1, 0.3]),
        ({"*": None, "transformer_blocks.0.attn": 1}, [None, 0.1, 0.3]),
        ({"transformer_blocks.0.attn": 0.2}, [0.2, None, None]),
        (1, [None] * 3),
    ]:
        enable(subject.model, sparse=sparse, dense_steps=0)
        assert shares_in(subject) == shares


def test_sparsity_outlasts_copies_and_processors_but_not_disable():
    subject = tiny_models.flux()
    states = [(type(module), set(vars(module))) for module in subject.model.modules()]
    enable(subject.model, "8bit", 0.15, 0)
    subject.model.set_attn_processor(diffusers.models.transformers.transformer_flux.FluxAttnProcessor())
    for other in (copy.deepcopy(subject), pickle.loads(pickle.dumps(subject)), subject):
        assert [(each.sparse, each.precision) for each in problems_in(other)][1:] == [(0.15, "8bit")] * 2
        disable(other.model)
        assert [(type(module), set(vars(module))) for module in other.model.modules()] == states
        assert not other.model._forward_pre_hooks


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        *(({"sparse": bad}, ValueError, "sparse: got") for bad in (0, -1, 15, float("nan"), {"*": 0})),
        *(({"sparse": bad}, TypeError, "sparse: got") for bad in (True, "0.15", [0.15], {0: 0.15})),
        ({"sparse": {"blocks.9": 0.15}}, ValueError, "sparse: 'blocks.9' matches no layer"),
        ({"sparse": 0.15, "dense_steps": 6}, ValueError, "dense_steps: got 6"),
        ({"sparse": 0.15, "dense_steps": None}, TypeError, "dense_steps: got NoneType"),
        (
            {"sparse": 0.15, "precision": "8bit"},
            ValueError,
            "dense_steps: .* has no scheduler .*dense_steps=0",
        ),
    ],
)
def test_bad_arguments_leave_the_model_alone(options, kind, text):
    model = tiny_models.flux().model
    before = model.attn_processors
    with pytest.raises(kind, match=f"^{text}"):
        enable(model, **options)
    assert model.attn_processors == before


# Calls.


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("kind", ["keys", "expanded", "pairs", "additive"])
def test_only_a_mask_of_keys_is_sparse(is_fused, kind):
    subject, keys = tiny_models.flux(), torch.rand(2, 1, 1, 42) < 0.8
    mask = {
        "keys": keys,
        "expanded": keys.expand(2, 3, 42, 42),
        "pairs": torch.rand(42, 42) < 0.8,
        "additive": torch.randn(2, 1, 1, 42),
    }[kind]
    subject.inputs["joint_attention_kwargs"] = {"attention_mask": mask}
    if not is_fused:
        stock = diffusers.models.transformers.transformer_flux.FluxAttnProcessor
        subject.model.set_attn_processor(type("Other", (stock,), {})())
    want = subject()
    enable(subject.model, sparse=0.15, dense_steps=0)
    shares, counts = with_fallbacks(lambda: shares_in(subject))
    if kind in ("keys", "expanded"):
        assert (shares, counts) == ([None, 0.15, 0.15], {})
    else:
        assert (shares, counts) == (
            [None] * 3,
            {"sparse: a call has a mask other than a bool for each key": 2},
        )
    assert error(subject(), want) < 1e-5


@pytest.mark.parametrize("make", [tiny_models.qwen_image, other_models.dit])
@pytest.mark.parametrize("is_reentrant", [False, True])
@torch.enable_grad()
def test_a_call_that_is_differentiated_stays_exact(make, is_reentrant):
    subject = make()
    enable(subject.model, sparse=0.15, dense_steps=0)
    states = subject.inputs["hidden_states"].requires_grad_()
    shares, counts = with_fallbacks(
        lambda: shares_in(lambda: checkpoint(lambda _: subject(), states, use_reentrant=is_reentrant))
    )
    assert (shares, counts) == ([None] * 2, {"sparse: a call needs gradients": 1})


def test_exact_suspends_both_approximations():
    subject = tiny_models.flux()
    enable(subject.model, precision="8bit", sparse=0.15, dense_steps=0)

    def settings(run):
        return {(problem.precision, problem.sparse) for problem in problems_in(run)}

    with exact(subject):
        with pytest.raises(KeyError), exact(subject.model):
            raise KeyError
        assert settings(subject) == {("exact", None)}
        other = copy.deepcopy(subject)
        enable(subject.model, sparse=0.3, dense_steps=0)
        assert settings(subject) == {("exact", None)}
    assert settings(subject) == {("8bit", None), ("8bit", 0.3)}
    assert settings(other) == {("8bit", None), ("8bit", 0.15)}


# Steps.


class Sampler:
    """The loop of a pipeline for images or from an image, around a model of two layers."""

    def __init__(self, scheduler):
        self.transformer, self.scheduler = other_models.dit().model, scheduler

    @property
    def components(self):
        return vars(self)

    def __call__(self, steps, begin=0, *, tells_begin=True, on_step=None):
        self.scheduler.set_timesteps(steps)
        begin *= self.scheduler.order
        if tells_begin and hasattr(self.scheduler, "set_begin_index"):
            self.scheduler.set_begin_index(begin)
        x = torch.randn(1, 4, 4, 4)
        for t in self.scheduler.timesteps[begin:]:
            noise = self.transformer(x, t[None], torch.tensor([1])).sample
            x = self.scheduler.step(noise, t, x)[0].tanh()
            if on_step is not None:
                on_step()


def pattern(run, layers=2):
    """For each call of the model, whether its last layer is sparse."""
    return "".join("s" if share else "-" for share in shares_in(run)[layers - 1 :: layers])


@pytest.mark.parametrize(
    ("scheduler", "whole", "from_an_image"),
    [
        (diffusers.FlowMatchEulerDiscreteScheduler, "--ssssssss", "-ssss"),
        (diffusers.UniPCMultistepScheduler, "--ssssssss", "-ssss"),
        (diffusers.DDIMScheduler, "--ssssssss", "-ssss"),
        (partial(diffusers.PNDMScheduler, skip_prk_steps=True), "---ssssssss", None),
        (diffusers.HeunDiscreteScheduler, "----" + "s" * 15, "--" + "s" * 7),
    ],
)
def test_the_first_steps_of_every_run_are_dense(scheduler, whole, from_an_image):
    pipeline = Sampler(diffusers.DDPMScheduler())
    enable(pipeline, sparse=0.15)
    pipeline.scheduler = scheduler()
    assert pattern(lambda: pipeline(10)) == whole
    if from_an_image is not None:
        assert pattern(lambda: pipeline(10, 5)) == from_an_image
    assert pattern(lambda: pipeline(10)) == whole


def test_a_run_may_begin_late_without_telling_its_scheduler_or_be_interrupted():
    pipeline = Sampler(diffusers.FlowMatchEulerDiscreteScheduler())
    enable(pipeline, sparse=0.15, dense_steps=0.4)
    with pytest.raises(StopIteration):
        pipeline(10, on_step=iter(range(5)).__next__)
    assert pattern(lambda: pipeline(10, 5, tells_begin=False)) == "--sss"


@pytest.mark.parametrize(
    ("dense_steps", "steps", "dense"), [(0, 3, 0), (0.01, 3, 1), (0.2, 15, 3), (0.28, 25, 7), (1, 3, 3)]
)
def test_dense_steps_are_rounded_up_and_kept(dense_steps, steps, dense):
    pipeline = Sampler(diffusers.FlowMatchEulerDiscreteScheduler())
    enable(pipeline, sparse=0.15, dense_steps=0.5)
    enable(pipeline, dense_steps=dense_steps)
    enable(pipeline)
    assert pattern(lambda: pipeline(steps)) == "-" * dense + "s" * (steps - dense)


def test_two_transformers_and_two_calls_in_a_step():
    first, _ = test_pipelines.built(test_pipelines.wan)
    parts = first.components | {"transformer_2": tiny_models.wan().model}
    pipeline = diffusers.WanPipeline(**parts, boundary_ratio=0.9)
    pipeline.set_progress_bar_config(disable=True)
    enable(pipeline, sparse=0.15, dense_steps=0.4)
    options = test_pipelines.wan()[2] | {"prompt_embeds": torch.randn(2, 7, 24), "output_type": "latent"}
    calls = []
    pipeline.transformer_2.register_forward_hook(lambda *_: calls.append(1))
    shares = shares_in(lambda: pipeline(**options, num_inference_steps=5))
    assert shares[2::4] == [None] * 4 + [0.15] * 6
    assert len(calls) == 8


def test_outside_a_run_a_model_is_exact_and_says_why():
    pipeline = Sampler(diffusers.FlowMatchEulerDiscreteScheduler())
    enable(pipeline, sparse=0.15)
    pipeline(2)
    inputs = other_models.dit().inputs
    shares, counts = with_fallbacks(lambda: shares_in(lambda: pipeline.transformer(**inputs)))
    assert (shares, counts) == ([None] * 2, {"sparse: the scheduler does not show which step this is": 1})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_pipeline_follows_its_own_scheduler(clone):
    pipeline = Sampler(diffusers.FlowMatchEulerDiscreteScheduler())
    enable(pipeline, sparse=0.15)
    other = clone(pipeline)
    assert pattern(lambda: other(5)) == "-ssss"


def test_a_model_does_not_keep_its_pipeline_and_may_go_on_in_another():
    pipeline = Sampler(diffusers.FlowMatchEulerDiscreteScheduler())
    enable(pipeline, sparse=0.15)
    other, reference = copy.copy(pipeline), weakref.ref(pipeline)  # As from_pipe shares the components.
    gc.disable()
    try:
        del pipeline
        assert reference() is None
    finally:
        gc.enable()
    assert pattern(lambda: other(5)) == "-ssss"
    other.scheduler = diffusers.DDIMScheduler()
    enable(types.SimpleNamespace(components=other.components))
    assert pattern(lambda: other(5)) == "-ssss"


def compile_blocks(pipeline, **options):
    for block in pipeline.transformer.transformer_blocks:
        block.compile(**options)


def compile_in_place(pipeline, **options):
    pipeline.transformer.compile(**options)


def compile_as_a_wrapper(pipeline, **options):
    pipeline.transformer = torch.compile(pipeline.transformer, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("apply", "scheduler"),
    [
        (compile_blocks, diffusers.FlowMatchEulerDiscreteScheduler),
        (compile_in_place, diffusers.DDIMScheduler),
        (compile_as_a_wrapper, diffusers.FlowMatchEulerDiscreteScheduler),
    ],
)
def test_compiled_code_follows_the_steps_and_is_not_traced_again(apply, scheduler):
    graphs, ran = [], []

    def backend(graph, _):
        graphs.append(graph)
        marks = ["s" if "0.15" in line else "-" for line in graph.code.splitlines() if "ops.braid." in line]
        return lambda *inputs: ran.extend(marks) or graph(*inputs)

    def compiled_pattern(*arguments):
        ran.clear()
        pipeline(*arguments)
        assert set(ran[::2]) == {"-"}
        return "".join(ran[1::2])

    pipeline = Sampler(scheduler())
    enable(pipeline, sparse=0.15)
    apply(pipeline, fullgraph=True, backend=backend)
    assert compiled_pattern(10) == "--ssssssss"
    traced = len(graphs)
    assert traced <= 3
    pipeline.scheduler = scheduler()
    assert compiled_pattern(20, 5) == "---" + "s" * 12
    assert len(graphs) == traced
    with exact(pipeline):
        assert compiled_pattern(3) == "---"
    assert compiled_pattern(3) == "-ss"


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dynamic"),
    [(tiny_models.flux_with_a_mask_and_hints, False), (other_models.cogvideox, True), (auraflow, True)],
)
def test_sparse_layers_compile_as_one_graph(make, dynamic):
    subject, code = make(), []
    want = subject()
    enable(subject.model, sparse=0.15, dense_steps=0)
    sparse_calls = shares_in(subject).count(0.15)
    backend = aot_autograd(fw_compiler=lambda graph, _: code.append(graph.code) or make_boxed_func(graph))
    subject.model.compile(fullgraph=True, dynamic=dynamic, backend=backend)
    assert error(subject(), want) < 1e-5
    assert sum("ops.braid." in line and "0.15" in line for line in code[-1].splitlines()) == sparse_calls > 0


def test_a_block_that_outlives_its_model_can_be_copied():
    subject = tiny_models.flux()
    enable(subject.model, sparse=0.15, dense_steps=0)
    block = subject.model.transformer_blocks[1]
    del subject
    gc.collect()
    assert copy.deepcopy(block).state_dict().keys() == block.state_dict().keys()
