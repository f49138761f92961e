"""The names that users may rely on. Each stays for good, so none is added by accident."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import braid_attn as braid

FLASH_2 = """flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func flash_attn_varlen_func
    flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func flash_attn_with_kvcache"""
FLASH_3 = """flash_attn_combine flash_attn_func flash_attn_qkvpacked_func flash_attn_varlen_func
    flash_attn_with_kvcache get_scheduler_metadata"""

MODULES = {
    "": """BlockMask KV KVCache LayerNorm RMSNorm RangeMask Rope Stream attention gated_residual
        joint_attention measure_8bit_error merge modulate norm_rope varlen_attention""",
    ".comfyui": "NODE_CLASS_MAPPINGS NODE_DISPLAY_NAME_MAPPINGS",
    ".compat": """fallbacks flash_attn flash_attn_interface install replace_sdpa
        record_sdpa register_transformers sageattention scaled_dot_product_attention vllm_flash_attn3""",
    ".compat.flash_attn": f"bert_padding flash_attn_interface {FLASH_2}",
    ".compat.flash_attn.bert_padding": """index_first_axis index_first_axis_residual index_put_first_axis
        pad_input unpad_input unpad_input_for_concatenated_sequences""",
    ".compat.flash_attn.flash_attn_interface": FLASH_2,
    ".compat.flash_attn.layers": "rotary",
    ".compat.flash_attn.layers.rotary": """RotaryEmbedding apply_rotary_emb apply_rotary_emb_func
        apply_rotary_emb_kv_ apply_rotary_emb_qkv_ apply_rotary_emb_torch""",
    ".compat.flash_attn.ops": "triton",
    ".compat.flash_attn.ops.activations": "swiglu",
    ".compat.flash_attn.ops.triton": "rotary",
    ".compat.flash_attn.ops.triton.rotary": "apply_rotary",
    ".compat.flash_attn_interface": FLASH_3,
    ".compat.sageattention": """sageattn sageattn_qk_int8_pv_fp16_cuda sageattn_qk_int8_pv_fp16_triton
        sageattn_qk_int8_pv_fp8_cuda sageattn_qk_int8_pv_fp8_cuda_sm90 sageattn_varlen""",
    ".compat.vllm_flash_attn3": FLASH_3,
    ".diffusers": """Comparison Gather Plan Report Split compare disable enable exact parallelize
        register_plan""",
    ".distributed": "attention joint_attention",
}
NEEDS_ITS_HOST = ".compat.vllm_omni"

MEMBERS = {
    "BlockMask": "density from_dense picture to_dense",
    "KV": "k v shift key_mask dense",
    "KVCache": "append clear extend pin shift window",
    "LayerNorm": "weight bias eps",
    "RMSNorm": "weight eps",
    "RangeMask": "block_causal density k_len neighborhood picture q_len sliding_window tile_order to_dense",
    "Rope": "cos sin layout from_complex",
    "Stream": "q k v q_norm k_norm rope key_mask query_mask keep dense",
    "Comparison": "psnr seconds exact_seconds errors fallbacks picture",
    "Gather": "sequence dim",
    "Plan": "attention inputs outputs",
    "Split": "sequence dim ndim optional",
    "Report": "fused plain untouched blocks stock",
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_every_other_module_is_private():
    root = Path(braid.__file__).parent
    paths = [path.relative_to(root).with_suffix("").parts for path in root.rglob("*.py")]
    names = {"".join(f".{part}" for part in path if part != "__init__") for path in paths}
    assert {name for name in names if "._" not in name} == {*MODULES, NEEDS_ITS_HOST}


@pytest.mark.parametrize("path", MODULES)
def test_the_names_of_a_module(path):
    module, names = importlib.import_module(f"braid_attn{path}"), set(MODULES[path].split())
    assert set(module.__all__) == names <= set(vars(module))
    if hasattr(module, "__path__"):  # A package shows nothing else, but for its own modules.
        others = {f"{path}.{name}" for name in public(vars(module)) - names}
        assert others <= {*MODULES, NEEDS_ITS_HOST}


def test_the_members_of_the_classes():
    def members(kind):
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        return public([*dir(kind), *(field.name for field in fields)])

    exported = {name: getattr(module, name) for module in (braid, braid.diffusers) for name in module.__all__}
    found = {name: members(kind) for name, kind in exported.items() if inspect.isclass(kind)}
    assert found == {name: set(names.split()) for name, names in MEMBERS.items()}
