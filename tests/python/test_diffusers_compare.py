"""`compare`, and sparse layers at a length at which they approximate."""

import io
import itertools
import math

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from PIL import Image

import braid_attn as braid
import test_pipelines
import tiny_models
from braid_attn._checks import MIN_SPARSE_KEYS
from braid_attn.diffusers import compare, enable, exact
from braid_attn.diffusers._frames import frames_of, psnr, side_by_side
from reference import BOUND_IN_8_BITS, error


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def long_model():
    """Its layer only attends, with one head."""
    layer = Attention(16, heads=1, dim_head=16)
    for projection in (layer.to_q, layer.to_k, layer.to_v, layer.to_out[0]):
        projection.weight.copy_(torch.eye(16))
    layer.to_out[0].bias.zero_()
    return torch.nn.Sequential(layer)


def test_the_figures_are_those_of_a_sparse_call_against_an_exact_one():
    model, generator = long_model(), torch.Generator().manual_seed(1)
    enable(model, sparse={"0": 0.1}, dense_steps=0)
    x = torch.randn(1, MIN_SPARSE_KEYS, 1, 16, generator=torch.Generator().manual_seed(1))
    got, want = braid.attention(x, x, x, sparse=0.1), braid.attention(x, x, x)

    def as_images(out):
        return out.view(8, 1, 128, 128).sigmoid()

    # The generator is made outside, so each call would draw other noise from it.
    found = compare(model, lambda: as_images(model(torch.randn(x.flatten(2).shape, generator=generator))))
    assert found.errors == {"0": pytest.approx(float((got - want).norm() / want.norm()), 1e-3)}
    assert found.errors["0"] > 1e-3
    squares = (as_images(got) - as_images(want)).square().mean()
    assert found.psnr == pytest.approx(-10 * math.log10(squares), abs=0.01)
    assert min(found.seconds, found.exact_seconds) > 0
    assert str(found).splitlines()[::3] == [f"PSNR: {found.psnr:.1f} dB", f"  0: {found.errors['0']:.3f}"]

    pixels = np.array(Image.open(io.BytesIO(found._repr_png_())))[-128:, :, 0]
    last_frames = torch.cat([as_images(want)[-1, 0], as_images(got)[-1, 0]], 1)
    np.testing.assert_allclose(pixels, last_frames * 255, atol=0.51)


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [True, False])
def test_text_rows_of_a_sparse_block_are_exact_and_image_rows_are_not(is_fused):
    subject, outs = tiny_models.flux(image=(64, 128)), []
    layer = subject.model.single_transformer_blocks[0].attn
    if not is_fused:
        layer.set_processor(type("Other", (type(layer.processor),), {})())
    layer.register_forward_hook(lambda _, __, out: outs.append(out))
    enable(subject.model, sparse={"single*": 0.1}, dense_steps=0)
    subject()
    with exact(subject):
        subject()
    got, want = outs
    assert error(got[:, :7], want[:, :7]) < 1e-5 < 1e-3 < error(got[:, 7:], want[:, 7:])


def test_a_pipeline_draws_the_same_noise_and_keeps_its_settings(capsys):
    pipeline, sample = test_pipelines.built(test_pipelines.flux)
    report, state = enable(pipeline, sparse=0.15), torch.get_rng_state()
    found = compare(pipeline, lambda: sample(generator=None, output_type="pil"))
    assert found.psnr > 50  # So few keys run exactly.
    assert found.errors == {path: 0 for path, note in report.fused.items() if "sparse at" in note}
    assert "3/3" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)
    assert enable(pipeline) == report


def test_it_lists_the_calls_that_stayed_exact():
    subject = tiny_models.flux()
    subject.inputs["joint_attention_kwargs"] = {"attention_mask": torch.randn(42, 42)}
    enable(subject.model, sparse=0.15, dense_steps=0)
    found = compare(subject, subject)
    assert (found.psnr, found.errors) == (math.inf, {})
    assert found.fallbacks == {"sparse: a call has a mask other than a bool for each key": 2}
    assert "Fell back 2 times (sparse: a call has a mask" in str(found)


def test_it_measures_8_bits(eight_bit):
    subject = tiny_models.flux().to(eight_bit.device, eight_bit.dtype)
    report = enable(subject, precision="8bit")
    found = compare(subject, subject)
    assert found.errors.keys() == report.fused.keys()
    assert all(0 < each < BOUND_IN_8_BITS for each in found.errors.values())
    assert 30 < found.psnr < math.inf


def test_what_cannot_be_compared_is_refused():
    subject, seeds = tiny_models.flux(), itertools.count()
    enable(subject)
    with pytest.raises(ValueError, match=r"^pipeline: has no layer that is sparse or in 8 bits"):
        compare(subject, subject)
    enable(subject, sparse=0.15, dense_steps=0)
    with pytest.raises(TypeError, match=r"^run: got Tensor"):
        compare(subject, subject())
    with pytest.raises(TypeError, match=r"^run: returned NoneType"):
        compare(subject, lambda: None)
    with pytest.raises(ValueError, match=r"^run: gave two different results"):
        compare(subject, lambda: np.random.default_rng(next(seeds)).random((8, 8, 3)))


FORMS = {
    "np": lambda x: WanPipelineOutput(frames=x.numpy()[None] / 255),
    "pt": lambda x: (x.permute(0, 3, 1, 2)[None] / 255,),
    "pil": lambda x: WanPipelineOutput(frames=[[Image.fromarray(frame) for frame in x.numpy()]]),
    "decoded": lambda x: x.permute(3, 0, 1, 2)[None] / 127.5 - 1,
    "bytes": lambda x: list(x.numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_video_gives_the_same(form):
    want = torch.randint(250, (5, 6, 64, 3), dtype=torch.uint8)
    got, exact_frames = (frames_of(FORMS[form](x)) for x in (want + 5, want))
    assert psnr(got, exact_frames) == pytest.approx(20 * math.log10(255 / 5), 1e-5)
    pixels = torch.from_numpy(np.array(side_by_side(got, exact_frames, "sparse")))
    assert torch.equal(pixels[-24:], torch.cat([want, want + 5], 2)[[0, 1, 3, 4]].flatten(0, 1))


def test_a_result_that_is_not_finite_has_no_psnr():
    want = frames_of(torch.rand(1, 3, 4, 4))
    got = want.where(want < 0.5, torch.nan)
    assert math.isnan(psnr(got, want))
    assert side_by_side(got, want, "sparse").width == 128
