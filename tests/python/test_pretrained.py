"""Q, K and V of a trained transformer, with the outliers and offsets that random inputs lack."""

import os

import pytest
import torch

import reference

pytestmark = pytest.mark.slow

# A name on huggingface.co, or a folder that holds the model.
MODEL = os.environ.get("BRAID_TEST_MODEL", "facebook/dinov2-small")


@pytest.fixture(scope="module")
def activations():
    """The q, k and v of each layer, for a photograph."""
    import skimage.data
    import transformers

    try:
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    except OSError as reason:
        pytest.skip(f"cannot load {MODEL}: {reason}")
    pixels = torch.from_numpy(skimage.data.astronaut())[:448, :448].permute(2, 0, 1)[None] / 255
    found = []

    class Capture(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                found.append([x.transpose(1, 2) for x in args[:3]])
            return function(*args, **(kwargs or {}))

    with torch.no_grad(), Capture():
        model((pixels - 0.45) / 0.225)
    assert len(found) == model.config.num_hidden_layers
    return found


def test_every_layer_meets_the_accuracy_contract(backend, activations):
    for layer in activations:
        q, k, v = (x.to(backend.device, backend.dtype) for x in layer)
        reference.assert_attends_like_flash(q if q.is_cuda else q[:, ::3], k, v)  # The reference is slow.


def test_in_8_bits_every_layer_beats_plain_fp8(eight_bit, activations):
    for layer in activations:
        reference.assert_beats_plain_fp8(*(x.to(eight_bit.device, eight_bit.dtype) for x in layer))
