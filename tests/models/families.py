"""Tiny random models of current architectures, by their `model_type` in transformers."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
_QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 32}
_ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
_TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_PER_LAYER = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 16} | _TWO_KINDS
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}

TEXT = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen3": {},
    "phi3": {},
    "olmo3": _TWO_KINDS,
    "smollm3": {},
    "gemma2": {},
    "gemma4_text": _PER_LAYER | {"global_head_dim": 32, "final_logit_softcapping": 30.0},
    "gemma3n_text": _PER_LAYER
    | {"laurel_rank": 8, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 2},
    "granite": {"logits_scaling": 4.0},
    "cohere2": _TWO_KINDS | {"logit_scale": 0.25},
    "mixtral": _EXPERTS,
    "qwen3_moe": _QWEN_EXPERTS,
    "gpt_oss": _EXPERTS,
    "glm4_moe": _ROUTED,
    "deepseek_v3": _ROUTED
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 32},
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | _SHARED,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _MAMBA2 | _EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128},
    "mamba": {"state_size": 4},
}
_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VIT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
MULTIMODAL = {
    "gemma3": (_TWO_KINDS, _VIT | {"image_size": 64, "patch_size": 4}),
    "mistral3": ({"model_type": "mistral"}, _VIT | {"model_type": "pixtral", "head_dim": 16}),
    "llama4": (
        _EXPERTS | {"intermediate_size_mlp": 128},
        _VIT | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "qwen2_5_vl": (_THREE_AXES, _QWEN_VIT),
    "qwen3_vl": (_THREE_AXES, _QWEN_VIT | {"deepstack_visual_indexes": []}),
    "qwen3_5": (_DELTA_NET, _QWEN_VIT),
}
"""The changes to each one's language model, and its vision model."""

FAMILIES = [*TEXT, *MULTIMODAL]


def model(family):
    if family in TEXT:
        return tiny.model(family, initializer_range=0.1, **TEXT[family])
    text, vision = MULTIMODAL[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, text_config=tiny.sizes() | {"initializer_range": 0.1} | text, vision_config=dict(vision)
    )
    return AutoModelForImageTextToText.from_config(config).eval()


def load_as_trl_does(folder):
    architecture = AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
