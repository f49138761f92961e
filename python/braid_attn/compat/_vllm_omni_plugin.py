"""What vllm-omni runs in each of its processes, by this package's entry point."""

import os


def register() -> None:
    """vllm-omni takes no new names for backends, so Braid's stands in for the one that is asked for."""
    name = os.environ.get("BRAID_VLLM_OMNI_BACKEND")
    if not name:
        return
    from vllm_omni.diffusion.attention.backends import registry
    from vllm_omni.diffusion.attention.parallel.ring import RingParallelAttention

    from ._vllm_omni_ring import on_braids_ring

    slot = registry.DiffusionAttentionBackendEnum[name.upper()]
    registry.register_diffusion_backend(slot, "braid_attn.compat.vllm_omni.BraidBackend")
    RingParallelAttention.run_attention = on_braids_ring(RingParallelAttention.run_attention, name.upper())
