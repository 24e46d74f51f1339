"""Tiny models of common families and their variants, built and saved by transformers itself.

The saved names and layouts are therefore the ones that real loaders expect, and the live
modules say what each expert's matrices are without going through hotslice.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from testbed.tiny_oracles import get_live_experts

EXPERTS = 8
EXPERTS_PER_TOKEN = 2
LAYERS = 3
VOCABULARY = 128
HIDDEN = 64
# Neither HIDDEN nor half of it, so that gate, up and their stack are all oblong.
EXPERT_SIZE = 96


@dataclass(frozen=True)
class Family:
    model_class: str
    settings: dict[str, Any]
    expert_layers: tuple[int, ...] = (0, 1, 2)
    projections: tuple[str, ...] = ("gate", "up", "down")
    original_format: bool = True
    # Turns a saved (name, tensor) into the publisher's, where transformers saves it otherwise.
    as_published: Callable[[str, torch.Tensor], tuple[str, torch.Tensor]] | None = None


def restore_kimi_layers(key: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """On saving Kimi, transformers applies the vision tower's renaming to the text layers too."""
    return key.replace("language_model.model.blocks.", "language_model.model.layers."), tensor


def _transpose_experts(key: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """transformers loads Qwen3-VL's experts in either orientation, but saves only [out, in]."""
    return key, tensor.mT.contiguous() if ".experts." in key else tensor


_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": EXPERTS_PER_TOKEN,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LOCAL = _TEXT | {"num_local_experts": EXPERTS, "intermediate_size": EXPERT_SIZE}
_MIXED = _TEXT | {"moe_intermediate_size": EXPERT_SIZE, "intermediate_size": 128}
_ROUTED = _MIXED | {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1}
_GROUPS = {"n_group": 2, "topk_group": 1}
_LATENT_ATTENTION = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 64}

_GLM = _ROUTED | {"first_k_dense_replace": 1, "head_dim": 32}
_DEEPSEEK = _ROUTED | _LATENT_ATTENTION | {"first_k_dense_replace": 1}
_DEEPSEEK_V4 = {
    **_TEXT,
    **_INDEXER,
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": EXPERT_SIZE,
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 64,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
}
_QWEN = _MIXED | {"num_experts": EXPERTS, "norm_topk_prob": True}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_QWEN_VL = {
    "text_config": {
        **_MIXED,
        "num_experts": EXPERTS,
        "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]},
    },
    "vision_config": {
        **_VISION,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    },
}
_KIMI = {
    "text_config": _DEEPSEEK | {"model_type": "deepseek_v3"},
    "vision_config": {
        **_VISION,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "pos_emb_height": 4,
        "pos_emb_width": 4,
    },
    "projection_hidden_size": 32,
    "tie_word_embeddings": False,
}
_NEMOTRON = {
    **{key: value for key, value in _ROUTED.items() if key != "num_hidden_layers"},
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "moe_shared_expert_intermediate_size": EXPERT_SIZE,
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 32,
    "n_groups": 1,
    "chunk_size": 32,
}

FAMILIES = {
    "glm4_moe": Family("Glm4MoeForCausalLM", _GLM, (1, 2)),
    "glm4_moe_grouped": Family("Glm4MoeForCausalLM", _GLM | _GROUPS, (1, 2)),
    "glm4_moe_stacked": Family("Glm4MoeForCausalLM", _GLM, (1, 2), original_format=False),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", _DEEPSEEK | _INDEXER, (1, 2)),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _DEEPSEEK, (1, 2)),
    "deepseek_v3_grouped": Family("DeepseekV3ForCausalLM", _DEEPSEEK | _GROUPS, (1, 2)),
    "deepseek_v4": Family("DeepseekV4ForCausalLM", _DEEPSEEK_V4),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM", _QWEN | {"shared_expert_intermediate_size": EXPERT_SIZE}
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN),
    "qwen3_moe_stacked": Family("Qwen3MoeForCausalLM", _QWEN, original_format=False),
    "qwen3_vl_moe": Family("Qwen3VLMoeForConditionalGeneration", _QWEN_VL),
    "qwen3_vl_moe_transposed": Family(
        "Qwen3VLMoeForConditionalGeneration", _QWEN_VL, as_published=_transpose_experts
    ),
    "kimi_k25": Family(
        "Kimi_K25ForConditionalGeneration", _KIMI, (1, 2), as_published=restore_kimi_layers
    ),
    "mixtral": Family("MixtralForCausalLM", _LOCAL),
    "minimax_m2": Family("MiniMaxM2ForCausalLM", _LOCAL | {"head_dim": 32}),
    "nemotron_h": Family("NemotronHForCausalLM", _NEMOTRON, (1, 3), projections=("up", "down")),
    "granitemoe": Family("GraniteMoeForCausalLM", _LOCAL),
    # Square like the real gpt-oss, so that shapes cannot reveal a missed transposition.
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _LOCAL | {"intermediate_size": HIDDEN, "head_dim": 32, "max_position_embeddings": 131072},
    ),
    "llama4": Family(
        "Llama4ForCausalLM",
        _LOCAL | {"intermediate_size_mlp": 128, "head_dim": 32},
    ),
}


def build_tiny(name: str, dtype: torch.dtype = torch.float32, seed: int = 0) -> PreTrainedModel:
    """The live model. Its values are exact in BF16, so both dtypes give the same weights."""
    family = FAMILIES[name]
    model_class = getattr(transformers, family.model_class)
    config = model_class.config_class(**copy.deepcopy(family.settings))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class._from_config(config, dtype=torch.float32)
        for key, tensor in model.state_dict().items():
            _randomize(key, tensor)
            if tensor.is_floating_point():
                tensor.copy_(tensor.bfloat16())
    if dtype != torch.float32:
        # Unlike `.to`, this leaves in float32 what the family keeps so, such as router biases.
        weights = model.state_dict()
        with torch.random.fork_rng(devices=[]):
            model = model_class._from_config(config, dtype=dtype)
        model.load_state_dict(weights)
    return model.eval().requires_grad_(False)


def save_tiny(
    name: str, directory: Path, dtype: torch.dtype = torch.float32, seed: int = 0, **options: Any
) -> PreTrainedModel:
    """Save `build_tiny`'s model and return it; `options` go to `save_pretrained`."""
    family, model = FAMILIES[name], build_tiny(name, dtype, seed)
    model.save_pretrained(directory, save_original_format=family.original_format, **options)
    if family.as_published:
        rewrite_tensors(Path(directory), family.as_published)
    return model


def get_expert_weight(
    model: PreTrainedModel, layer: int, expert: int, projection: str
) -> torch.Tensor:
    """The [out, in] matrix that the live model applies as "gate", "up" or "down"."""
    matrix = get_live_experts(model)[layer, expert, f"{projection}_proj"]
    return matrix.clone(memory_format=torch.contiguous_format)


def _randomize(key: str, tensor: torch.Tensor) -> None:
    """Default initialization leaves routers and biases zero, and experts too weak to matter."""
    if key.endswith("tid2eid"):
        tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :EXPERTS_PER_TOKEN])
    elif key.endswith((".gate.weight", ".router.weight")):
        tensor.normal_(std=HIDDEN**-0.5)
    elif ".experts." in key or key.endswith(("e_score_correction_bias", ".router.bias")):
        tensor.normal_(std=0.1)


def rewrite_tensors(
    directory: Path, change: Callable[[str, torch.Tensor], tuple[str, torch.Tensor]]
) -> None:
    weight_map: dict[str, str] = {}
    for shard in sorted(directory.glob("*.safetensors")):
        # Cloned, since loaded tensors may map the file about to be replaced.
        tensors = dict(change(key, tensor.clone()) for key, tensor in load_file(shard).items())
        save_file(tensors, shard, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard.name)
    index = directory / "model.safetensors.index.json"
    if index.exists():
        index.write_text(json.dumps(json.loads(index.read_text()) | {"weight_map": weight_map}))
