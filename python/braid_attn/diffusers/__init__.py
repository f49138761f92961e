"""Runs the attention of diffusers models through Braid: ``braid.diffusers.enable(pipeline)``."""

from ._switch import disable, enable

__all__ = ["disable", "enable"]
