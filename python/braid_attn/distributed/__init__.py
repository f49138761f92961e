"""Context parallelism on ``torch.distributed``: each rank passes its own rows, and gets theirs back."""

from ._api import attention, joint_attention

__all__ = ["attention", "joint_attention"]
