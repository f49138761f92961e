"""Runs the attention of diffusers models through Braid, on one device or divided among several."""

from ._parallelize import parallelize
from ._plan import Gather, Plan, Split
from ._plans import register_plan
from ._report import Report
from ._switch import disable, enable

__all__ = ["Gather", "Plan", "Report", "Split", "disable", "enable", "parallelize", "register_plan"]
