"""What libraries import beside the attention, once they have found ``flash_attn``."""

from . import rotary

__all__ = ["rotary"]
