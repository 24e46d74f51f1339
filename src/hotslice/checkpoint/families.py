"""The family table: how models name experts and routers, and what shapes cannot tell.

`python -m testbed.sweep` checks it against every MoE model type of transformers.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# The keys under which a multimodal or composite config nests its language model's settings.
SECTION_KEYS = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config")
COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
ENABLE_KEYS = ("is_moe", "enable_moe_block")
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
GROUP_KEYS = ("n_group", "num_expert_group")
MTP_SECTION_KEY = "mtp_config"
MTP_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "use_mtp",
)
HIDDEN_SIZE_KEYS = ("hidden_size", "d_model")
# The input size of experts that work on a projection of the hidden state.
LATENT_SIZE_KEYS = ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")

PROJECTIONS = GATE, UP, DOWN = ("gate_proj", "up_proj", "down_proj")
FUSED = "gate_up_proj"
# A stem is a projection's name as a checkpoint spells it.
STEMS = {
    **{name: name for name in (*PROJECTIONS, FUSED)},
    "w1": GATE,
    "w3": UP,
    "v1": UP,
    "w2": DOWN,
    "w13": FUSED,
    "input_linear": FUSED,
    "output_linear": DOWN,
}

# Most names are `<block>.experts.<tail>`. These match `<block>` and `<tail>` in the other stacks.
OTHER_STACKS = (
    re.compile(r"(.*\.(?:block_sparse_moe|mlp))\.((?:in|out)put_linear\..*)"),  # Granite, JetMoE
    re.compile(r"(.*)\.switch_mlp\.(.*)"),  # MLX
    re.compile(r"(.*\.moe)\.((?:gate|up|down)_proj\..*)"),  # Step
    re.compile(r"(.*\.feed_forward)\.((?:up|down)_proj(?:_\w+)?(?:\.\d+)?)"),  # Ergo
)
# Modules between `experts` and the projections, in vLLM and DBRX.
INNER_MODULES = ("routed_experts", "mlp")
OTHER_TOWER = re.compile(r"vis(?:ion|ual)|image|audio|speech|perception|talker|code2wav")
ATTENTION = re.compile(r"attn|attention")
SHARED_EXPERT = re.compile(r"shared|share_expert")

# A tensor has an entry for each expert if its name matches one of these two: the first anywhere
# in the layer, the second from the start of its name within the experts' block.
ROUTER_IN_LAYER = re.compile(r"\brouter|\bmoe_stat|\bexpert_bias|e_score_correction_bias")
ROUTER_IN_BLOCK = re.compile(r"gate\b|gate_kernel|[^.]*expert")
# The exceptions: latent projections, and the parts of a router that precede its logits.
NO_EXPERT_AXIS = re.compile(
    r"\brouted_expert_(?:down_proj|up_proj|norm)\.|\b(?:pre|post)_expert_(?:norm|proj)\."
    r"|\brouter\.scale$|\bgate\.(?:down_proj\.|router_states_scale|router_mlp\.(?!out_proj))"
)
EXPERT_AXIS_IS_LAST = re.compile(r"gate_kernel|moe_stat")
# DeepSeek-V4's first layers look each token's experts up in this table of ids.
HASH_TABLE = "tid2eid"


@dataclass(frozen=True)
class Family:
    """How a family departs from the rules above."""

    stems: Mapping[str, str] = field(default_factory=dict)  # in addition to STEMS
    interleaved_stems: tuple[str, ...] = ()  # whose gate and up rows alternate
    transposed_stems: tuple[str, ...] = ()  # stored [in, out], where shapes cannot tell
    marker: str | None = None  # identifies it in an expert's tensor name, without a `model_type`
    # Router outputs after those of the routed experts: a count, or the config key that has it.
    extra_router_outputs: int | str = "zero_expert_num"
    unreadable_reason: str | None = None
    unprunable_reason: str | None = None


_TRANSPOSED = (FUSED, UP, DOWN)
_ENCODER_DECODER = Family(
    unreadable_reason="its encoder and its decoder both have experts, so a layer index does not "
    "identify one set of them"
)

DEFAULT_FAMILY = Family()
# By the start of a `model_type`.
FAMILIES = {
    "aria": Family(stems={"fc1": FUSED, "fc2": DOWN}),
    "dbrx": Family(transposed_stems=("w2",)),
    "doge": Family(
        unreadable_reason="each of its experts is one row of two embedding tables, selected by "
        "product keys, and has no projection matrices"
    ),
    "ergo": Family(transposed_stems=_TRANSPOSED, marker=".feed_forward.up_proj"),
    "ernie4_5_vl_moe": Family(
        unprunable_reason="each layer numbers its text and vision experts together but routes "
        "them separately"
    ),
    "gpt_oss": Family(
        interleaved_stems=(FUSED, "w13"), transposed_stems=_TRANSPOSED, marker=f".{FUSED}_blocks"
    ),
    "inkling": Family(
        interleaved_stems=("w13",),
        marker="model.llm.layers.",
        extra_router_outputs="n_shared_experts",
    ),
    "jetmoe": Family(
        unprunable_reason="its expert count also applies to its attention experts, which a "
        "selection does not cover"
    ),
    "llama4": Family(transposed_stems=_TRANSPOSED, marker=f".feed_forward.experts.{FUSED}"),
    "nemotron_h": Family(
        stems={"gate_and_up_projs": UP, "down_projs": DOWN, "fc1": UP, "fc2": DOWN},
        transposed_stems=("gate_and_up_projs", "down_projs"),
    ),
    "nllb-moe": _ENCODER_DECODER,
    "openai_privacy_filter": Family(transposed_stems=_TRANSPOSED),
    "switch_transformers": _ENCODER_DECODER,
    "zaya": Family(extra_router_outputs=1),
}
# ERNIE's own release spells the type in another order than transformers does.
FAMILIES["ernie4_5_moe_vl"] = FAMILIES["ernie4_5_vl_moe"]
