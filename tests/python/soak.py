"""The problems of the soak test, each a function of its seed alone, and their checks.

Among thousands of small problems, chance takes some outputs beyond the bound of the other tests, so they get
three times that. Gradients get their documented bound. A problem waits for the GPU as seldom as it can,
since processes that share one are time-sliced on it.
"""

import random

import torch

import braid_attn as braid
import reference
from conftest import DTYPES, Backend
from gradients import gradients_of, map_inputs
from problems import NORMS, ROPES, RandomProblem
from reference import BOUND, BOUND_IN_8_BITS

WIDTHS = [(64, 64), (128, 128)] * 6 + [(dim, dim) for dim in (32, 36, 72, 96, 100, 160, 256, 512)]
WIDTHS += [(192, 128), (64, 128), (128, 40)]


def misfit(got, want, bound, row_factor=4):
    """The error over `bound`, or a row's over `row_factor` times that, as a scalar on the device.

    A result passes if this is at most 1. A row of zeros must be exact.
    """
    lengths, distances = want.norm(dim=-1).flatten(), (got - want).norm(dim=-1).flatten()
    usual = lengths.sum() / (lengths > 0).sum().clamp(min=1)
    allowed = row_factor * bound * lengths.clamp(min=usual) * (lengths > 0)
    whole = distances.norm() / (bound * lengths.norm() + 1e-300)
    return torch.cat([whole[None], distances / (allowed + 1e-300)]).max()


class Joint(RandomProblem):
    """Streams and past pieces, with every kind of norm, rotation, mask and layout."""

    def __init__(self, backend, seed):
        super().__init__(backend, seed)
        self.dim, self.value_dim = self.random.choice(WIDTHS)
        self.is_open = self.random.random() < 0.4
        self.is_causal = not self.is_open and self.random.random() < 0.3
        self.has_backward = self.random.random() < 0.25
        self.past, self.options = [], {}
        self.streams = self.make_streams()
        has_8_bits = backend.device == "cuda" and backend.dtype != torch.float32
        is_served = has_8_bits and max(self.dim, self.value_dim) <= 128 and not self.has_backward
        self.precision = "8bit" if self.random.random() < 0.2 and is_served else "exact"
        self.bias = self.make_mask()

    def uniform(self, *shape):
        return self.backend.rand(*shape)

    def row_mask(self, rows):
        return None if self.is_open else super().row_mask(rows)

    def stream(self, queries=None, keys=None):
        queries = self.rows() if queries is None else queries
        keys = self.rows() if keys is None else keys
        sides = (queries, self.heads, self.dim), (keys, self.key_heads, self.dim)
        norm, rope = (self.random.choice([*kinds.values(), *[kinds["none"]] * 6]) for kinds in (NORMS, ROPES))
        return braid.Stream(
            self.tensor(*sides[0]),
            *self.keys_and_values(keys),
            q_norm=norm(self.backend, *sides[0][1:]),
            k_norm=norm(self.backend, *sides[1][1:]),
            rope=tuple(rope(self.backend, self.batch, *side) for side in sides),
            key_mask=self.maybe(lambda: self.row_mask(keys), 0.3),
            query_mask=self.maybe(lambda: self.row_mask(queries), 0.3),
        )

    def make_streams(self):
        self.past = [self.piece() for _ in range(self.random.choice([0, 0, 1, 3]))]
        return [self.stream() for _ in range(self.random.randint(1, 3))]

    def make_mask(self):
        queries = sum(stream.q.shape[1] for stream in self.streams)
        keys = sum(piece.k.shape[1] for piece in (*self.past, *self.streams))
        self.options = {"mask": None if self.is_open else self.mask(queries, keys), "causal": self.is_causal}
        return reference.bias_of(self.streams, past=self.past, **self.options)

    def attend(self, streams, past):
        outs, lses = braid.joint_attention(
            streams, past=past, return_lse=True, precision=self.precision, **self.options
        )
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def exact(self, streams, past):
        return reference.attention(*reference.join(streams, past=past), bias=self.bias)

    def unfused(self, streams, past):
        dtype = self.backend.dtype
        out, lse = reference.attention(*reference.join(streams, dtype, past), bias=self.bias)
        return out.to(dtype), lse

    def misfits(self):
        """By what is measured."""
        bound = 2 * BOUND_IN_8_BITS if self.precision == "8bit" else 3 * BOUND[self.backend.dtype]
        out, lse = self.attend(self.streams, self.past)
        want, want_lse = self.exact(self.streams, self.past)
        assert (out.shape, lse.shape, out.dtype) == (want.shape, want_lse.shape, self.backend.dtype)
        distances = torch.where(lse == want_lse, 0, lse - want_lse).abs().flatten()
        found = {
            "output": misfit(out, want, bound),
            "LSE": torch.nn.functional.pad(distances, (0, 1)).max() / (4 * bound),
        }
        return found | self.gradient_misfits(want, want_lse) if self.has_backward else found

    def gradient_misfits(self, out, lse):
        """Against three times the output's bound, or 1.25 times the error of the unfused steps.

        Where a row sees one key, the gradient of its logit cancels, and only rounding is left. So each
        gradient that depends on the logits is joined with a result of its usual size that does not cancel.
        """
        inputs = self.streams, self.past
        seeds = [self.backend.randn(*result.shape) for result in (out, lse)]
        got, _ = gradients_of(self.attend, inputs, seeds=seeds)
        want, _ = gradients_of(self.exact, inputs, dtype=torch.float64, seeds=seeds)
        unfused, _ = gradients_of(self.unfused, inputs, seeds=seeds)

        def rows(gradients):
            remaining = iter(gradients)
            streams, past = map_inputs(inputs, lambda _: next(remaining))
            of_q = torch.cat([stream.q for stream in streams], 1)
            of_kv = torch.cat([torch.cat([piece.k, piece.v], 3) for piece in (*past, *streams)], 1)
            of_norms = torch.cat([out.norm()[None], *(x.double() for x in gradients if x.dim() == 1)])
            return torch.cat([of_q.double(), out], 3), of_kv, of_norms

        names = "gradient of q", "gradients of k and v", "gradients of the norms"
        found = {}
        for name, mine, true, other in zip(names, rows(got), rows(want), rows(unfused), strict=True):
            unfused_error = (other.double() - true).norm() / (true.norm() + 1e-300)
            bound = (1.25 * unfused_error).clamp(min=3 * BOUND[self.backend.dtype])
            found[name] = misfit(mine, true, bound, row_factor=10)  # As in reference.assert_close.
        return found


class Cached(Joint):
    """Its past is what earlier calls left in a rolling cache."""

    def make_streams(self):
        cache, self.stored = braid.KVCache(window=self.random.randint(1, 2)), {}
        cache.pin(self.piece())
        layout = self.random.choice(["interleaved", "half"])
        for step in range(self.random.randint(1, 3)):
            stream = self.stream()
            braid.joint_attention([stream], past=cache, store=cache)
            *_, kept = cache
            got, want = torch.cat([kept.k, kept.v], 3), torch.cat(reference.join([stream])[1:], 3)
            self.stored[f"stored piece {step}"] = misfit(got, want, BOUND[self.backend.dtype])
            cache.shift(self.backend.rope(1, self.dim // 2, layout=layout))
        self.past = list(cache)
        return [self.stream()]

    def misfits(self):
        return self.stored | super().misfits()


class Packed(Joint):
    """Segments for `varlen_attention`, as one stream of one sample."""

    def make_streams(self):
        self.batch = 1
        lengths = [(self.rows(), self.rows()) for _ in range(self.random.randint(1, 5))]
        self.starts = torch.tensor([(self.random.randint(0, 3),) * 2, *lengths]).cumsum(0).T.contiguous()
        queries, keys = (last + self.random.randint(0, 3) for last in self.starts[:, -1].tolist())
        return [braid.Stream(self.tensor(queries, self.heads, self.dim), *self.keys_and_values(keys))]

    def make_mask(self):
        self.precision = "exact"
        lengths = self.streams[0].q.shape[1], self.streams[0].k.shape[1]
        bias = reference.bias_of_segments(*lengths, *self.starts.tolist(), self.is_causal)
        return bias.to(self.backend.device)

    def attend(self, streams, past):
        q, k, v = (x[0] for x in (streams[0].q, streams[0].k, streams[0].v))
        starts = self.starts.to(q.device, torch.int32)
        out, lse = braid.varlen_attention(q, k, v, *starts, causal=self.is_causal, return_lse=True)
        return out[None], lse[None]


class Large(Joint):
    """One that takes a GPU's schedule to a corner. The CPU has none, and gets a small likeness."""

    def make_streams(self):
        self.dim = self.value_dim = self.random.choice([64, 128, 128])
        self.is_open = self.is_open or self.random.random() < 0.5
        self.is_causal = self.is_causal and not self.is_open
        shrink = 1 if self.backend.device == "cuda" else 8
        queries, keys = (max(rows // shrink, 1) for rows in self.choose_lengths())
        text = self.random.choice([0, min(77, queries, keys)])
        return [self.stream(text, text)] * (text > 0) + [self.stream(queries - text, keys - text)]


class ManyTiles(Large):
    """More tiles of 128 queries than a GPU has SMs, and a last wave of any size."""

    def choose_lengths(self):
        self.batch, self.key_heads = self.random.randint(1, 2), self.random.randint(3, 12)
        self.heads = self.key_heads * self.random.randint(1, 2)
        rows = 128 * self.random.choice([self.random.randint(150, 200), self.random.randint(150, 600)])
        return rows // (self.batch * self.heads), self.random.randint(100, 24_000_000 // rows)


class ManyKeys(Large):
    """A few tiles, each with thousands of keys."""

    def choose_lengths(self):
        self.batch = 1
        return self.random.choice([1, 128, self.random.randint(2, 400)]), self.random.randint(2000, 12_000)


KINDS = {Joint: 64, Cached: 12, Packed: 14, ManyTiles: 5, ManyKeys: 5}


def make_problem(device, seed):
    choose = random.Random(f"kind {seed}")
    (kind,) = choose.choices(list(KINDS), list(KINDS.values()))
    (dtype,) = choose.choices(DTYPES, [1, 5, 2])
    return kind(Backend(device, dtype, torch.Generator(device)), seed)


def faults_of(problem):
    """Describes each result that is out of bounds."""
    misfits = problem.misfits()
    about = f"{type(problem).__name__}, {problem.backend.dtype}, {problem.precision}"
    ratios = zip(misfits, torch.stack(list(misfits.values())).tolist(), strict=True)
    return [f"{name} is at {ratio:.3g} times its bound ({about})" for name, ratio in ratios if not ratio <= 1]
