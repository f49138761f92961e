"""The ``braid::`` torch ops.

Their names and schemas are stored in exported programs. An op may gain trailing arguments with defaults, and
may change in no other way.
"""

from . import activation, flops, format1, modulation, require, rowwise  # noqa: F401 (registers their ops)
