"""A tiny random model of any MoE model type of the installed transformers.

Nothing here imports hotslice: types are found, shrunk and saved with transformers alone.
"""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from testbed.families import restore_kimi_layers, rewrite_tensors
from testbed.tiny_settings import EXPERT_COUNT, OVERRIDES, SIZES, VOCABULARY_SIZE

TOKENS = torch.arange(3, VOCABULARY_SIZE - 25).reshape(4, -1)
MAX_PARAMETER_COUNT = 50_000_000
_COUNT_KEY = re.compile(r"(?:moe_)?(?:n|num)_(?:local_|routed_)?experts")
# In order of preference: the class that published checkpoints of a type name.
_AUTO_MAPPINGS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


@cache
def list_moe_model_types() -> list[str]:
    """Each type that has a model class, and an expert count anywhere in its default config."""

    def has_expert_count(settings: dict[str, Any]) -> bool:
        return any(
            has_expert_count(value) if isinstance(value, dict) else _COUNT_KEY.fullmatch(str(key))
            for key, value in settings.items()
        )

    model_types = []
    for model_type in sorted({name for mapping in _AUTO_MAPPINGS for name in mapping}):
        try:
            defaults = CONFIG_MAPPING[model_type]().to_dict()
        except Exception:  # Generic wrappers have no default config.
            continue
        if has_expert_count(defaults):
            model_types.append(model_type)
    return model_types


def build_tiny_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    """The default config with small sizes. `overrides` merge into nested sections."""
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**copy.deepcopy(_merge(_shrink(config_class()), overrides)))


def build_tiny_model(model_type: str, seed: int = 0, **overrides: Any) -> PreTrainedModel:
    """A float32 model in evaluation mode, whose values are exact in bfloat16."""
    class_name = next(mapping[model_type] for mapping in _AUTO_MAPPINGS if model_type in mapping)
    model_class = getattr(transformers, class_name)
    config = build_tiny_config(model_type, **overrides)
    with torch.device("meta"):
        shapes = model_class._from_config(copy.deepcopy(config)).state_dict()
    if sum(tensor.numel() for tensor in shapes.values()) > MAX_PARAMETER_COUNT:
        largest = max(shapes, key=lambda name: shapes[name].numel())
        raise ValueError(f"{largest} is {list(shapes[largest].shape)}; add its size to SIZES")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class._from_config(config, dtype=torch.float32)
        randomize_weights(model)
    return model.eval().requires_grad_(False)


def save_tiny_model(
    model_type: str, directory: Path, *, original_format: bool = True, **overrides: Any
) -> PreTrainedModel:
    """Save and return `build_tiny_model`'s result, by default under the publisher's names."""
    model = build_tiny_model(model_type, **overrides)
    model.save_pretrained(directory, save_original_format=original_format)
    if model_type == "kimi_k25":
        rewrite_tensors(directory, restore_kimi_layers)
    return model


def compute_logits(model: PreTrainedModel, tokens: torch.Tensor = TOKENS) -> torch.Tensor:
    """The text model's logits, or its last hidden state if it has no head."""
    model = getattr(model, "thinker", model)
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        output = model(**inputs, use_cache=False)
    return output.logits if "logits" in output else output.last_hidden_state


def randomize_weights(model: PreTrainedModel) -> None:
    """Default initialization leaves routers and biases zero, and experts too weak to matter."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERT_COUNT).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point():
            if re.search(r"expert|router|\.gate\.|put_linear|correction_bias", name):
                is_scale = tensor.numel() and bool((tensor == 1).all())
                tensor.normal_(mean=float(is_scale), std=0.1)
            if name.endswith("balancing_biases"):
                tensor[-1] = -1  # On loading Zaya, transformers resets this entry to -1.
            tensor.copy_(tensor.bfloat16())


def _shrink(default: PreTrainedConfig) -> dict[str, Any]:
    """The constructor arguments that make `default` small."""
    settings: dict[str, Any] = {}
    for key, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            settings[key] = _shrink(value)
            if default.sub_configs.get(key) in (transformers.AutoConfig, PreTrainedConfig):
                settings[key]["model_type"] = value.model_type
        elif key in SIZES and (value or (value is None and "expert" in key)):
            settings[key] = SIZES[key]
        elif _COUNT_KEY.fullmatch(key):
            settings[key] = EXPERT_COUNT
        elif key.endswith("_token_id") and type(value) is int and value >= VOCABULARY_SIZE:
            settings[key] = 0 if key == "pad_token_id" else VOCABULARY_SIZE - 1 - len(settings) % 24
    return _merge(settings, OVERRIDES.get(default.model_type, {}))


def _merge(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        key: _merge(settings[key], value) if isinstance(settings.get(key), dict) else value
        for key, value in overrides.items()
    }
