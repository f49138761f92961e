"""Code gives on deferred tensors what it gives on real ones."""

import copy

import pytest
import torch
from torch.nn import functional

from braid_attn.diffusers._blocks import _operations
from braid_attn.diffusers._blocks._deferred import Deferred
from braid_attn.diffusers._blocks._module_view import run_fused
from reference import error


@torch.no_grad()
def test_an_activation_overwrites_only_what_nothing_else_can_read(backend, monkeypatch):
    def run(program):
        addresses.clear()
        got, want = run_fused(program, block, inlined, x), program(block, x)
        assert error(got, want) < 2e-2
        return got.data_ptr() == addresses[0]

    def view_and_activation(y):
        view, activated = y[:], functional.gelu(y)
        return view, activated

    def forward(self, x):
        addresses.append((out := functional.linear(x, self.weight)).data_ptr())
        return out

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    monkeypatch.setattr(_operations, "has_fast_epilogue", lambda _: False)  # `forward` must get real tensors.
    block = torch.nn.ModuleDict({"up": torch.nn.Linear(8, 24)}).to(backend.device, backend.dtype)
    x, addresses, inlined = backend.randn(2, 5, 8), [], {torch.nn.Linear: forward}
    assert run(lambda block, x: functional.gelu(block.up(x)))
    assert run(lambda block, x: functional.silu(block.up(x)) * block.up(x))
    assert not run(lambda block, x: functional.gelu(y := block.up(x)).sin() + y)
    assert not run(lambda block, x: torch.stack(view_and_activation(block.up(x))))
    assert not run(lambda block, x: functional.silu(y := block.up(x)) * y)
    seen = []
    block.up.register_forward_hook(lambda *call: seen.append(call[2]))
    assert not run(lambda block, x: functional.gelu(block.up(x)))


def norm(x):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6)


def written_later(write):
    def program(block, x, y, table):
        pending = norm(x) * (1 + table), y + table * x, torch.cat([x, y], 1), functional.silu(x)
        write(block, x)
        return *pending, x

    return program


# Each takes a module that writes to its input, two [2, 5, 8] tensors, and a [2, 1, 8] table.
PROGRAMS = {
    "an operator in place": written_later(lambda _, x: x.__iadd__(1)),
    "a method in place": written_later(lambda _, x: x.mul_(2)),
    "a write through a view": written_later(lambda _, x: x[:, 1:].__setitem__(0, 3)),
    "out=": written_later(lambda _, x: torch.neg(x, out=x)),
    "inplace=": written_later(lambda _, x: functional.silu(x, inplace=True)),
    "a module that writes": written_later(lambda block, x: block.writer(x)),
    "a join that is written": lambda _, x, y, t: (torch.cat([x[:, :2], x[:, 2:]], 1).mul_(2), x),
    "a sum that stays wide": lambda _, x, y, t: (norm(total := x.float() + y * t), total),
    "a shift with no scale": lambda _, x, y, t: (norm(x) + t, norm(x) + y, y + norm(x), norm(x) + norm(y)),
    "a scale with no norm": lambda _, x, y, t: ((1 + t) * x + y, (1 + x) * (1 + y), x * (y + 1)),
    "tables of fewer axes": lambda _, x, y, t: (norm(x) * (1 + t[0, 0]) + y[0], x + y * t[0], x * t[..., :1]),
    "two scales": lambda _, x, y, t: (norm(x) * (1 + t) * (1 + t) + t + t,),
    "a gate on a modulation": lambda _, x, y, t: (x + t * (norm(y) * (1 + t)), x + t * (t * y)),
    "options": lambda _, x, y, t: (torch.add(x, y, alpha=2), x.to(dtype=torch.float16), x + True, x + 2),
    "gated twice": lambda _, x, y, t: (functional.gelu(x) * y * y, functional.silu(x) * functional.silu(y)),
    "two indices": lambda _, x, y, t: (
        norm(x) * (1 + y[0].index_select(0, torch.arange(5) % 2)) + y[1].index_select(0, torch.arange(5)),
        x + y * y[0].index_select(0, torch.tensor([3])),
    ),
    "channels that are apart": lambda _, x, y, t: (norm(x.mT.contiguous().mT + y),),
    "stacked tables": lambda _, x, y, t: (t[:1].view(1, 1, 2, 4) + x.view(2, 5, 2, 4).float(),),
    "no rows": lambda _, x, y, t: (norm(x[:, :0]) * (1 + t),),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_code_gives_on_deferred_tensors_what_it_gives_on_tensors(name, dtype):
    block = torch.nn.ModuleDict({"writer": torch.nn.ReLU(inplace=True)})
    inputs = [torch.randn(2, rows, 8, dtype=dtype) for rows in (5, 5, 1)]
    want = PROGRAMS[name](block, *copy.deepcopy(inputs))
    got = run_fused(PROGRAMS[name], block, {}, *inputs)
    assert not any(isinstance(each, Deferred) for each in got)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
