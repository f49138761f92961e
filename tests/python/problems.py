"""Makers of norms, rotations and whole random problems."""

import dataclasses
import random

import torch

import braid_attn as braid

# Each makes one for a tensor with `h` heads of `d` channels.
NORMS = {
    "none": lambda b, h, d: None,
    "rms": lambda b, h, d: braid.RMSNorm(b.weight(d), 1e-6),
    "rms, no weight": lambda b, h, d: braid.RMSNorm(None, 0.5),
    "rms, fp32 weight": lambda b, h, d: braid.RMSNorm(b.weight(d).float(), 1e-5),
    "rms, strided weight": lambda b, h, d: braid.RMSNorm(b.weight(3 * d)[1::3], 1e-5),
    "rms across heads": lambda b, h, d: braid.RMSNorm(b.weight(h * d), 1e-6),
    "layer": lambda b, h, d: braid.LayerNorm(b.weight(d), b.randn(d, std=0.2), 1e-6),
    "layer, bare": lambda b, h, d: braid.LayerNorm(None, None, 1e-6),
    "layer across heads": lambda b, h, d: braid.LayerNorm(b.weight(h * d), b.randn(h * d, std=0.2), 1e-6),
    "layer, bias across heads": lambda b, h, d: braid.LayerNorm(None, b.randn(h * d, std=0.2), 1e-6),
}


def doubled(rope):
    return braid.Rope(*(table.repeat_interleave(2, -1)[..., ::2] for table in (rope.cos, rope.sin)))


def phasors(angles):
    return torch.polar(torch.ones_like(angles), angles)


# Each makes one for a tensor of shape [n, s, h, d].
ROPES = {
    "none": lambda b, n, s, h, d: None,
    "each value twice": lambda b, n, s, h, d: doubled(b.rope(s, d // 2)),
    "complex64": lambda b, n, s, h, d: braid.Rope.from_complex(phasors(b.angles(s, d // 2))),
    "complex128": lambda b, n, s, h, d: braid.Rope.from_complex(phasors(b.angles(n, s, d // 2).double())),
    "batch of 1": lambda b, n, s, h, d: b.rope(1, s, 1, d // 2),
    "per head": lambda b, n, s, h, d: b.rope(n, s, h, d // 2),
    "half": lambda b, n, s, h, d: b.rope(s, d // 2, layout="half"),
    "half, partial, bf16": lambda b, n, s, h, d: b.rope(s, 3 * d // 8, layout="half", dtype=torch.bfloat16),
    "odd pairs, fp16": lambda b, n, s, h, d: b.rope(s, 5, dtype=torch.float16),
    "half, odd pairs": lambda b, n, s, h, d: b.rope(n, s, 13, layout="half"),
    "unlike strides": lambda b, n, s, h, d: dataclasses.replace(b.rope(s, 8), sin=b.angles(8, s).sin().T),
}


class RandomProblem:
    """Pieces, strides and masks of every kind."""

    def __init__(self, backend, seed):
        (backend.generator or torch).manual_seed(seed)
        self.backend, self.random = backend, random.Random(seed)
        self.batch, self.key_heads = self.random.randint(1, 3), self.random.randint(1, 2)
        self.heads = self.key_heads * self.random.randint(1, 2)
        self.dim = self.value_dim = self.random.choice([32, 64, 96, 128])

    def maybe(self, make, chance=0.5):
        return make() if self.random.random() < chance else None

    def rows(self):
        return self.random.choice([0, 1, 128, self.random.randint(2, 60), self.random.randint(100, 420)])

    def tensor(self, rows, heads, dim):
        layouts = [
            lambda: self.backend.randn(self.batch, rows, heads, dim),
            lambda: self.backend.randn(self.batch, heads, rows, dim).transpose(1, 2),
            lambda: self.backend.randn(self.batch, rows + 3, 3, heads, dim)[:, 2:-1, 1],
            lambda: self.backend.randn(self.batch, rows, heads, dim + 1)[..., 1:],
        ]
        return self.random.choice(layouts)()

    def keys_and_values(self, rows):
        return [self.tensor(rows, self.key_heads, dim) for dim in (self.dim, self.value_dim)]

    def uniform(self, *shape):
        return torch.rand(shape)

    def row_mask(self, rows):
        live = self.uniform(self.random.choice([1, self.batch]), 2 * rows) < self.random.choice([0.5, 1])
        for sample in live:
            sample[slice(*self.span(2 * rows))] = False
        return live.to(self.backend.device, self.random.choice([torch.bool, torch.int64]))[:, ::2]

    def span(self, length):
        return sorted(self.random.randint(0, length) for _ in range(2))

    def rope(self, rows, *axes):
        layout = self.random.choice(["interleaved", "half"])
        pairs = self.random.choice([self.dim // 2, 3 * self.dim // 8])
        return self.backend.rope(*axes[:1], rows, *axes[1:], pairs, layout=layout)

    def piece(self):
        rows = self.rows()
        axes = self.random.choice([(), (self.batch,), (self.batch, self.key_heads)])
        k, v = self.keys_and_values(rows)
        return braid.KV(
            k, v, self.maybe(lambda: self.rope(1, *axes)), self.maybe(lambda: self.row_mask(rows), 0.3)
        )

    def stream(self):
        queries, keys = self.rows(), self.rows()
        return braid.Stream(
            self.tensor(queries, self.heads, self.dim),
            *self.keys_and_values(keys),
            q_norm=self.maybe(lambda: braid.RMSNorm(self.backend.weight(self.dim), 1e-6)),
            rope=self.maybe(lambda: (self.rope(queries), self.rope(keys))),
            key_mask=self.maybe(lambda: self.row_mask(keys), 0.3),
            query_mask=self.maybe(lambda: self.row_mask(queries), 0.3),
        )

    def mask(self, queries, keys):
        def ranges():
            count = self.random.randint(1, 12)
            return braid.RangeMask(
                [(*self.span(queries), *self.span(keys)) for _ in range(count)], queries, keys
            )

        def dense():
            return ranges().to_dense()[None, None].to(self.backend.device)

        def additive():
            bias = self.backend.randn(self.batch, self.heads, queries, keys) * dense()
            return bias.masked_fill(dense(), -torch.inf)

        kinds = [lambda: None, ranges, lambda: [ranges() for _ in range(self.batch)], dense, additive]
        return self.random.choice(kinds)()
