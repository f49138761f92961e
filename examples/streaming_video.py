"""A small MiniMax-H3-style video model that samples chunk by chunk, with a rolling cache.

Rows lie as ``[prompt | chunk 0 | chunk 1 | ...]``. The prompt sees itself, and a chunk sees the prompt and
the chunks up to its own. Training runs all rows in one pass, under that mask. Sampling runs one chunk against
a cache of the earlier ones. Once the cache is full, each new chunk evicts the oldest and the rest move back
in time, so positions never leave the range that the model was trained on.

    python examples/streaming_video.py [cpu|cuda]
"""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor, nn

import braid_attn as braid

HEADS, HEAD_DIM, LAYERS = 2, 64, 2
WIDTH = HEADS * HEAD_DIM
FRAMES, FRAME_ROWS = 3, 50  # In a chunk, and in a frame.
CHUNK_ROWS = FRAMES * FRAME_ROWS
AXIS_PAIRS = 12  # For time and for space. The last quarter of a head does not turn.
LEVELS = 4  # Of noise. Level 0 is clean.


def rope_at(times: Tensor, places: Tensor) -> braid.Rope:
    speeds = 100 ** -torch.linspace(0, 1, AXIS_PAIRS, device=times.device)
    angles = torch.cat([times[:, None] * speeds, places[:, None] * speeds], 1)
    return braid.Rope(angles.cos(), angles.sin(), layout="half")


def positions(prompt_rows: int, first_chunk: int, chunks: int, device: torch.device) -> braid.Rope:
    prompt = torch.arange(prompt_rows, device=device)
    video = torch.arange(first_chunk * CHUNK_ROWS, (first_chunk + chunks) * CHUNK_ROWS, device=device)
    return rope_at(torch.cat([0 * prompt, video // FRAME_ROWS]), torch.cat([prompt, video % FRAME_ROWS]))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Parameter(0.5 * torch.randn(3, LEVELS, WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm_weights = nn.Parameter(torch.rand(2, HEAD_DIM) + 1)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(
        self,
        x: Tensor,
        levels: Tensor,
        rope: braid.Rope,
        mask: braid.RangeMask | None = None,
        past: Iterable[braid.KV] = (),
        store: list[braid.KV] | braid.KVCache | None = None,
    ) -> Tensor:
        shift, scale, gate = self.modulation
        modulated = braid.modulate(x, shift, scale, levels, braid.RMSNorm(None, 1e-5))
        q, k, v = self.qkv(modulated).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        q_norm, k_norm = (braid.RMSNorm(weight, 1e-5) for weight in self.norm_weights)
        stream = braid.Stream(q, k, v, q_norm=q_norm, k_norm=k_norm, rope=rope)
        (attended,) = braid.joint_attention([stream], mask=mask, past=past, store=store)
        return braid.gated_residual(x, self.out(attended.flatten(2)), gate, levels)


def levels_like(x: Tensor, level: int) -> Tensor:
    return torch.full((x.shape[1],), level, device=x.device)


class Model(nn.Module):
    def __init__(self, block: type[Block] = Block) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(LAYERS))

    def forward(
        self, prompt: Tensor, video: Tensor, window: int | None = None, levels: Tensor | None = None
    ) -> Tensor:
        """All chunks in one pass, clean unless given ``levels``. Each sees ``window`` earlier ones."""
        prompt_rows, chunks = prompt.shape[1], video.shape[1] // CHUNK_ROWS
        mask = braid.RangeMask.block_causal(
            [prompt_rows] + [CHUNK_ROWS] * chunks, window=None if window is None else window + 1, sink=1
        )
        x = torch.cat([prompt, video], 1)
        rope = positions(prompt_rows, 0, chunks, x.device)
        levels = levels_like(x, 0) if levels is None else torch.cat([levels_like(prompt, 0), levels])
        for block in self.blocks:
            x = block(x, levels, rope, mask=mask)
        return x[:, prompt_rows:]


class Sampler:
    def __init__(self, model: Model, prompt: Tensor, window: int | None = None) -> None:
        self.layers = [(block, braid.KVCache(window)) for block in model.blocks]
        self.window = window
        self.slot = 0  # Where in time the next chunk goes.
        rope = positions(prompt.shape[1], 0, 0, prompt.device)
        for block, cache in self.layers:
            kept: list[braid.KV] = []
            prompt = block(prompt, levels_like(prompt, 0), rope, store=kept)
            cache.pin(kept[0])

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The next chunk, and what the model makes of it once it is clean."""
        chunk = noise
        for level in range(LEVELS - 1, 0, -1):
            chunk = torch.lerp(chunk, self._run(chunk, level), 1 / level)
        result = self._run(chunk, 0)
        if self.slot == self.window:
            back = rope_at(*torch.tensor([[-FRAMES], [0]], device=noise.device))
            for _, cache in self.layers:
                cache.shift(back)
        else:
            self.slot += 1
        return chunk, result

    def _run(self, x: Tensor, level: int) -> Tensor:
        """Only a clean chunk enters the cache."""
        rope = positions(0, self.slot, 1, x.device)
        for block, cache in self.layers:
            x = block(x, levels_like(x, level), rope, past=cache, store=cache if level == 0 else None)
        return x


@torch.no_grad()
def compare(device: str, dtype: torch.dtype, prompt_rows: int, window: int | None) -> float:
    """The relative difference between six sampled chunks' cached results and their one-pass result."""
    torch.manual_seed(0)
    model = Model().to(device, dtype)
    prompt = torch.randn(1, prompt_rows, WIDTH, device=device, dtype=dtype)
    sampler = Sampler(model, prompt, window)
    steps = [
        sampler.sample(noise) for noise in torch.randn(6, 1, CHUNK_ROWS, WIDTH, device=device, dtype=dtype)
    ]
    video, cached = (torch.cat(chunks, 1) for chunks in zip(*steps, strict=True))
    one_pass = model(prompt, video, window)
    return float((cached - one_pass).float().norm() / (one_pass - video).float().norm())


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    print(f"Cached against one pass, with no eviction: {compare(device, dtype, 37, None):.1e}")
    # A shift keeps the distances between chunks, and on purpose not their distance from the prompt.
    print(f"With a window of 2 chunks and no prompt:   {compare(device, dtype, 0, 2):.1e}")
    print(f"With that window and a prompt:             {compare(device, dtype, 37, 2):.1e}")
