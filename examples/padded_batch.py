"""A Hunyuan-style block on a batch whose prompts differ in length.

The text is padded to one length and comes with a mask. Braid takes the mask as it is: nothing is unpadded,
the host never learns the lengths, and tiles of padding are skipped.

    python examples/padded_batch.py [cpu|cuda]
"""

import sys

import torch
from torch import Tensor, nn

import braid_attn as braid

HEADS, HEAD_DIM = 4, 64
WIDTH = HEADS * HEAD_DIM


class Branch(nn.Module):
    """The weights of one kind of token."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.norm_weights = nn.Parameter(torch.rand(2, HEAD_DIM) + 0.5)
        self.out = nn.Linear(WIDTH, WIDTH)

    def stream(self, x: Tensor, rope: braid.Rope | None = None, mask: Tensor | None = None) -> braid.Stream:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        q_norm, k_norm = (braid.RMSNorm(weight, 1e-6) for weight in self.norm_weights)
        return braid.Stream(q, k, v, q_norm=q_norm, k_norm=k_norm, rope=rope, key_mask=mask, query_mask=mask)


class DoubleBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.image = Branch()
        self.text = Branch()

    def forward(
        self, image: Tensor, text: Tensor, rope: braid.Rope, text_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        image_out, text_out = braid.joint_attention(
            [self.image.stream(image, rope=rope), self.text.stream(text, mask=text_mask)]
        )
        return self.image.out(image_out.flatten(2)), self.text.out(text_out.flatten(2))


@torch.no_grad()
def compare(device: str, dtype: torch.dtype) -> float:
    """The largest relative difference between a sample in the batch and the same sample alone."""
    torch.manual_seed(0)
    block = DoubleBlock().to(device, dtype)
    lengths = [9, 300, 141]
    image, text = (torch.randn(len(lengths), rows, WIDTH, device=device, dtype=dtype) for rows in (256, 300))
    angles = torch.rand(256, HEAD_DIM // 2, device=device) * 2 * torch.pi
    rope = braid.Rope(angles.cos(), angles.sin())
    text_mask = torch.arange(300, device=device) < torch.tensor(lengths, device=device)[:, None]
    text[~text_mask] = torch.nan  # Padding may hold anything.

    together = torch.cat(block(image, text, rope, text_mask), 1).float()
    differences = []
    for sample, length in enumerate(lengths):
        alone = torch.cat(block(image[sample, None], text[sample, None, :length], rope), 1)[0].float()
        differences.append((together[sample, : len(alone)] - alone).norm() / alone.norm())
    return torch.stack(differences).max().item()


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    difference = compare(device, torch.float32 if device == "cpu" else torch.bfloat16)
    print(f"Padded batch against each sample alone: {difference:.1e}")
