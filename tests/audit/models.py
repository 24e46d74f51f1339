"""Small dense and MoE checkpoints, as dictionaries of tensors that a test can edit."""

from functools import cache

import torch

from testbed.checkpoints import save_checkpoint
from testbed.quantizers import QUANTIZERS, Calibration

HIDDEN, INNER, VOCABULARY, EXPERTS = 128, 256, 512, 8
LAYER = "model.layers.1"


def build_original(*, moe, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape, mean=0.0, std=0.02):
        return (mean + std * torch.randn(shape, generator=generator)).bfloat16()

    def draw_mlp(prefix):
        shapes = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
        return {f"{prefix}.{name}_proj.weight": draw(*shape) for name, shape in shapes.items()}

    tensors = {
        "model.embed_tokens.weight": draw(VOCABULARY, HIDDEN),
        "model.norm.weight": draw(HIDDEN, mean=1, std=0.2),
        "lm_head.weight": draw(VOCABULARY, HIDDEN),
    }
    for layer in ("model.layers.0", LAYER):
        tensors[f"{layer}.input_layernorm.weight"] = draw(HIDDEN, mean=1, std=0.2)
        tensors[f"{layer}.self_attn.q_proj.bias"] = draw(HIDDEN)
        tensors |= {f"{layer}.self_attn.{n}_proj.weight": draw(HIDDEN, HIDDEN) for n in "qkvo"}
        if not moe:
            tensors |= draw_mlp(f"{layer}.mlp")
            continue
        tensors[f"{layer}.mlp.gate.weight"] = draw(EXPERTS, HIDDEN)
        tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = 7 + draw(EXPERTS).float()
        tensors |= draw_mlp(f"{layer}.mlp.shared_experts")
        for expert in range(EXPERTS):
            tensors |= draw_mlp(f"{layer}.mlp.experts.{expert}")
    config = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "tie_word_embeddings": False}
    return tensors, config | ({"n_routed_experts": EXPERTS} if moe else {})


def quantize_model(tensors, config, quantizer="ct_nvfp4"):
    """Quantizes every projection with the format's own library."""
    calibration, quantized = Calibration(torch.tensor(0.125)), {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            result = QUANTIZERS[quantizer](tensor, calibration)
            quantized |= {name.removesuffix("weight") + r: t for r, t in result.tensors.items()}
        else:
            quantized[name] = tensor
    return quantized, config | {"quantization_config": result.config}


@cache
def _build_pair(moe):
    original = build_original(moe=moe)
    return quantize_model(*original), original


def build_pair(*, moe):
    """(tensors, config) of an NVFP4 model and of its original. The dictionaries are copies."""
    return [(dict(tensors), dict(config)) for tensors, config in _build_pair(moe)]


def save_model(directory, model):
    return save_checkpoint(directory, model[0], **model[1])


def list_problems(results):
    """The status and the code of every weight that fails or warns."""
    return {
        name: (result.status, result.code)
        for name, result in results.items()
        if result.status in ("fail", "warn")
    }


def prune_model(model, kept):
    """Keeps the experts `kept`, in that order, in every layer."""
    tensors, config = model
    pruned = {}
    for name, tensor in tensors.items():
        head, found, tail = name.partition(".experts.")
        if not found:
            pruned[name] = tensor[kept] if ".mlp.gate." in name else tensor
        elif (expert := int(tail.partition(".")[0])) in kept:
            pruned[f"{head}.experts.{kept.index(expert)}.{tail.partition('.')[2]}"] = tensor
    return pruned, config | {"n_routed_experts": len(kept)}
