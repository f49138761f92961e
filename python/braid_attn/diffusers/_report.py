"""What `enable` did."""

from collections import Counter
from dataclasses import dataclass, field


def _summary(layers: dict[str, str]) -> list[str]:
    """Layers whose paths differ only in their numbers share a line."""
    groups = Counter(
        (".".join("*" if step.isdigit() else step for step in path.split(".")) or "the model", reason)
        for path, reason in layers.items()
    )
    return [
        f"  {pattern}{f' x {count}' if count > 1 else ''}: {reason}"
        for (pattern, reason), count in groups.items()
    ]


@dataclass(frozen=True)
class Report:
    """Each of these gives, by the path of a layer, why it is there. Print it for a summary.

    Attributes:
        fused: Braid runs their norm, RoPE, joining of streams and attention.
        plain: They keep their own steps, and Braid runs the attention.
        untouched: Nothing in them has changed.
    """

    fused: dict[str, str] = field(default_factory=dict)
    plain: dict[str, str] = field(default_factory=dict)
    untouched: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, layers in (("Fused", self.fused), ("Plain", self.plain), ("Left alone", self.untouched)):
            if layers:
                lines += [f"{title}: {len(layers)}", *_summary(layers)]
        return "\n".join(lines)
