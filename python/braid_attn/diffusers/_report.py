"""What `enable` did."""

from collections import Counter
from dataclasses import dataclass, field


def _summary(layers: dict[str, str]) -> list[str]:
    """Layers whose paths differ only in their numbers share a line, if they share their reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in layers.items():
        pattern = ".".join("*" if step.isdigit() else step for step in path.split("."))
        groups.setdefault((pattern, reason), []).append(path)
    reasons = Counter(pattern for pattern, _ in groups)
    return [
        f"  {pattern} x {len(paths)}: {reason}"
        if len(paths) > 1
        else f"  {(paths[0] if reasons[pattern] > 1 else pattern) or 'the model'}: {reason}"
        for (pattern, reason), paths in groups.items()
    ]


@dataclass(frozen=True)
class Report:
    """Each of these gives, by the path of a layer, why it is there. Print it for a summary.

    Attributes:
        fused: Braid runs their norm, RoPE, joining of streams and attention.
        plain: They keep their own steps, and Braid runs the attention.
        untouched: Nothing in them has changed.
        blocks: Braid runs the norms, modulation, gates, residual connections and activations of these blocks.
            The summary leaves them out.
        stock: Such blocks, or modules within them, that run their stock code instead.
    """

    fused: dict[str, str] = field(default_factory=dict)
    plain: dict[str, str] = field(default_factory=dict)
    untouched: dict[str, str] = field(default_factory=dict)
    blocks: dict[str, str] = field(default_factory=dict)
    stock: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        sections = {
            "Fused": self.fused,
            "Plain": self.plain,
            "Left alone": self.untouched,
            "Row-wise work left as stock": self.stock,
        }
        for title, layers in sections.items():
            if layers:
                lines += [f"{title}: {len(layers)}", *_summary(layers)]
        return "\n".join(lines)
