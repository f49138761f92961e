"""The fixtures that run a test on every back end."""

import dataclasses
import os

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

import braid_attn as braid
from braid_attn import _native
from braid_attn.compat._approximation import installed
from poison import poisoned_allocations

pytest.register_assert_rewrite("gradients", "reference", "sharding", "tangents", "ulysses")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# Or it also draws the constants of whichever modules are imported, and examples depend on the tests before.
providers.is_local_module_file = lambda _: False

os.environ["BRAID_8BIT"] = "always"  # Or calls as short as most tests' would run exactly.
os.environ["BRAID_STAND_INS"] = "always"  # Or they would leave some dtypes and head dims to torch.

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
NEEDS_GPU = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU of compute capability 8.0 or more")
DTYPES = torch.float32, torch.bfloat16, torch.float16


@dataclasses.dataclass(frozen=True)
class Backend:
    """A device and dtype, and makers of inputs for them."""

    device: str
    dtype: torch.dtype
    generator: torch.Generator | None = None

    def randn(self, *shape, std=1.0, mean=0.0):
        return (torch.randn(shape, device=self.device, generator=self.generator) * std + mean).to(self.dtype)

    def rand(self, *shape):
        return torch.rand(shape, device=self.device, generator=self.generator)

    def qkv(self, batch, queries, keys, heads, dim, *, key_heads=None, value_dim=None, logit_std=1.0):
        k, v = (self.randn(batch, keys, key_heads or heads, width) for width in (dim, value_dim or dim))
        return self.randn(batch, queries, heads, dim, std=logit_std), k, v

    def weight(self, size):
        return self.randn(size, std=0.25, mean=1.0)

    def angles(self, *shape):
        return self.rand(*shape) * (2 * torch.pi)

    def rope(self, *shape, layout="interleaved", dtype=torch.float32):
        angles = self.angles(*shape)
        return braid.Rope(angles.cos().to(dtype), angles.sin().to(dtype), layout)

    def holes(self):
        """Of the first 8 keys, sample 0 keeps 0-2 and sample 1 keeps 5-7."""
        live = torch.ones(2, 24, dtype=torch.bool, device=self.device)
        live[0, 3:8] = live[1, :5] = False
        return live

    def ragged(self, rows):
        """Dead runs that are longer than a tile, single holes, and a sample with nothing."""
        live = self.rand(4, rows) < 0.7
        live[1] = True
        live[1, :300] = live[1, 450:777] = live[2, 130:] = live[3] = False
        return live

    def stream(self, rows, *, batch=2, heads=3, dim=64, value_dim=None):
        """With a norm and a rotation, as most models have them."""
        norms = {name: braid.RMSNorm(self.weight(dim), 1e-6) for name in ("q_norm", "k_norm")}
        tensors = self.qkv(batch, rows, rows, heads, dim, value_dim=value_dim)
        return braid.Stream(*tensors, **norms, rope=self.rope(rows, dim // 2))


def _choice(device, dtype):
    name = f"{device}-{str(dtype).removeprefix('torch.')}"
    return pytest.param(Backend(device, dtype), id=name, marks=[NEEDS_GPU] if device == "cuda" else [])


@pytest.fixture(params=[_choice(device, dtype) for device in ("cpu", "cuda") for dtype in DTYPES])
def backend(request):
    """Every device in every dtype."""
    return request.param


@pytest.fixture(params=[_choice("cpu", torch.float32), *(_choice("cuda", dtype) for dtype in DTYPES)])
def each_kernel(request):
    """The same for costly tests, less the dtypes that the CPU only widens to fp32."""
    return request.param


@pytest.fixture(params=[_choice("cpu", torch.bfloat16), _choice("cuda", torch.bfloat16)])
def bf16(request):
    """Every device, for tests that the dtype does not bear on."""
    return request.param


@pytest.fixture(params=[_choice("cpu", torch.float32), _choice("cuda", torch.float32)])
def fp32(request):
    """Every device, for tests that need a tight bound."""
    return request.param


@pytest.fixture(params=[_choice("cuda", torch.bfloat16)])
def gpu(request):
    return request.param


@pytest.fixture(params=[_choice("cuda", dtype) for dtype in DTYPES[1:]])
def gpu16(request):
    """The GPU in both dtypes of 16 bits."""
    return request.param


@pytest.fixture(params=[_choice("cuda", dtype) for dtype in DTYPES[1:]])
def eight_bit(request):
    """Wherever precision="8bit" runs."""
    return request.param


@pytest.fixture(
    params=[
        pytest.param(Backend("cpu", torch.float32), id="gloo"),
        pytest.param(Backend("cuda", torch.bfloat16), id="nccl", marks=NEEDS_GPU),
    ]
)
def wired(request):
    """For ranks that are processes."""
    return request.param


@pytest.fixture
def native_calls(monkeypatch):
    """The names of the native functions of attention, as they are called."""
    names = []
    for name in ("attention", "attention_jvp", "attention_backward"):
        run = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *x, name=name, run=run: names.append(name) or run(*x))
    return names


@pytest.fixture(autouse=True)
def _fresh_state():
    installed.value = None
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Or each of pytest-xdist's workers keeps as much memory as its largest test took."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def poisoned_memory():
    with poisoned_allocations():
        yield
