"""Trains a tiny MeanFlow model on Braid and on plain PyTorch, and compares their loss curves.

The model u(z, r, t) learns the mean velocity between the times r and t, so one step takes noise to data. Its
target is v - (t - r) du/dt, where v is the velocity at t, and du/dt a Jacobian-vector product. Braid gives u
and du/dt in one pass. Plain PyTorch needs its MATH kernel, which holds every score.

    python examples/mean_flow.py [cpu|cuda]
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from training import Curves, largest_gap, train, train_plainly

import braid_attn as braid

SAMPLES, ROWS, CHANNELS = 16, 32, 8
HEADS, HEAD_DIM = 2, 32
WIDTH = HEADS * HEAD_DIM
EPS = 1e-5

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, braid.Rope], Tensor]


def attend_on_braid(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, rope: braid.Rope) -> Tensor:
    norm = braid.RMSNorm(weight, EPS)
    return braid.joint_attention([braid.Stream(q, k, v, q_norm=norm, k_norm=norm, rope=rope)])[0]


def attend_plainly(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, rope: braid.Rope) -> Tensor:
    def prepare(x: Tensor) -> Tensor:
        a, b = functional.rms_norm(x.transpose(1, 2).float(), [HEAD_DIM], weight, EPS).chunk(2, -1)
        return torch.cat([a * rope.cos - b * rope.sin, a * rope.sin + b * rope.cos], -1)

    # Under both autocast and forward mode, torch's attention fails in its backward pass on a GPU.
    with torch.autocast(q.device.type, enabled=False):
        out = functional.scaled_dot_product_attention(prepare(q), prepare(k), v.transpose(1, 2).float())
    return out.transpose(1, 2).to(v.dtype)


class Model(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.embed = nn.Linear(CHANNELS, WIDTH)
        self.embed_times = nn.Sequential(nn.Linear(2, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm_weight = nn.Parameter(torch.ones(HEAD_DIM))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, CHANNELS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        """``z`` is ``[B, S, C]``, and the times are ``[B, 1, 1]``."""
        frequencies = torch.logspace(0, -2, HEAD_DIM // 2, device=z.device)
        angles = torch.arange(ROWS, device=z.device)[:, None] * frequencies
        x = self.embed(z) + self.embed_times(torch.cat([t, t - r], -1))
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        attended = self.attend(q, k, v, self.norm_weight, braid.Rope(angles.cos(), angles.sin(), "half"))
        velocity: Tensor = self.head(x + attended.flatten(2))
        return velocity.float()


def mean_flow_loss(model: nn.Module, device: str) -> Tensor:
    """All rows of a sample are equal, which only attention can find out."""
    clean = torch.randn(SAMPLES, 1, CHANNELS, device=device)
    noise = torch.randn(SAMPLES, ROWS, CHANNELS, device=device)
    r, t = (times.clone() for times in torch.rand(2, SAMPLES, 1, 1, device=device).sort(0).values)
    r[SAMPLES // 4 :] = t[SAMPLES // 4 :]  # Most samples train plain flow matching, which steadies the rest.
    z, v = torch.lerp(clean, noise, t), noise - clean
    u, du_dt = torch.func.jvp(model, (z, r, t), (v, torch.zeros_like(r), torch.ones_like(t)))[:2]
    return functional.mse_loss(u, (v - (t - r) * du_dt).detach())


def train_both(device: str, dtype: torch.dtype) -> Curves:
    torch.manual_seed(0)
    model, plain = Model(attend_on_braid).to(device), Model(attend_plainly).to(device)
    plain.load_state_dict(model.state_dict())
    loss_of = partial(mean_flow_loss, device=device)
    return train(model, loss_of, device, dtype), train_plainly(plain, loss_of, device, dtype)


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    curves = train_both(device, torch.float32 if device == "cpu" else torch.bfloat16)
    print(f"MeanFlow, every fifth step; the largest gap is {largest_gap(curves):.1e} of the fall")
    for name, losses in zip(("Braid", "plain"), curves, strict=True):
        print(f"  {name}", *(f"{loss:.4f}" for loss in losses[::5].tolist()))
