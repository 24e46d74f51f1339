"""What calibration will cost, from the headers alone. Neither torch nor transformers is needed."""

import math
from collections import Counter

import msgspec

from hotslice.calibrate.candidates import MAX_RETENTION_FACTOR, SelectionRequest
from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.module_kinds import classify_weight
from hotslice.checkpoint.weight import Weight

CPU_SCRATCH_MEMORY = 512 << 20
LOGIT_ROWS = 256  # the tokens whose logits are in memory together

_VALUE_SIZE = 4  # float32; in BF16, activations and decoded weights take half
_DENSE_COPIES = 2  # decoded, and on some CPUs packed as int16 through a temporary of that size
_INTERPRETER_MEMORY = 1 << 30
_VALUES_PER_ELEMENT = {"U8": 2, "I32": 8, "U32": 8}
# A layer's input and output, the attention's output, and the experts' input and output.
_ACTIVATION_COPIES = 5
# The tensors of the size of a batch's hidden state that are alive within a layer.
_TEMPORARY_COPIES = 24


class CalibrationCost(msgspec.Struct, frozen=True, kw_only=True):
    """Upper estimates in bytes, for an empty store."""

    pass_count: int
    read_bytes: int  # over all passes
    weight_disk: int  # the weights that are in the store only while they are used
    activation_disk: int
    surplus_disk: int  # experts that stay in the store for a criterion that is then not chosen
    memory: int


def estimate_cost(
    layout: Layout,
    *,
    calibration_tokens: int,
    held_out_tokens: int,
    sequence_length: int,
    request: SelectionRequest | None,
) -> CalibrationCost:
    sizes: Counter[int | None] = Counter()
    value_counts: Counter[int | str] = Counter()
    for weight in group_weights(layout, routed=False):
        kind, layer = classify_weight(layout, weight)
        if layer is not None or kind != "other":
            sizes[layer] += weight.size
            value_counts[kind if layer is None else layer] += _count_values(weight)
    trunk_size, expert_values = sizes.pop(None, 0), 0
    for number, experts in layout.layers.items():
        sizes[number] += sum(layout.get_expert_sizes(number).values())
        modules = {
            w.module: w for w in layout.get_expert(number, experts.ids[0]).projections.values()
        }
        expert_values = max(expert_values, sum(map(_count_values, modules.values())))

    is_measured = bool(request and held_out_tokens)
    pass_count, evaluated_tokens, surplus = 1, 0, 0
    if request and is_measured:
        pass_count += request.needs_all_scores
        evaluated_tokens = held_out_tokens * (len(request.candidates) + 1)
    if request and not request.field:
        experts_by_layer = request.inventory.experts
        selected = request.select_placeholder_experts(str(request.keep))
        kept = sum(experts_by_layer[n][expert] for n, ids in selected.items() for expert in ids)
        total = sum(sum(experts.values()) for experts in experts_by_layer.values())
        surplus = is_measured * (min(MAX_RETENTION_FACTOR * kept, total) - kept)

    width = layout.model_config.get_int("hidden_size") or 0
    vocabulary_size = layout.model_config.get_int("vocab_size") or 0
    embedding_values = max(value_counts.pop(kind, 0) for kind in ("embedding", "head"))
    layer_values = _DENSE_COPIES * max(value_counts.values(), default=0) + 3 * expert_values
    layer_values += _TEMPORARY_COPIES * max(sequence_length, 2048) * width
    head_values = is_measured * (embedding_values + 6 * LOGIT_ROWS * vocabulary_size)
    larger, smaller = sorted([calibration_tokens, evaluated_tokens], reverse=True)
    return CalibrationCost(
        pass_count=pass_count,
        read_bytes=trunk_size + pass_count * sum(sizes.values()),
        weight_disk=trunk_size + sum(sorted(sizes.values())[-2:]),
        activation_disk=(_ACTIVATION_COPIES * larger + smaller) * width * _VALUE_SIZE,
        surplus_disk=surplus,
        memory=_INTERPRETER_MEMORY
        + min(CPU_SCRATCH_MEMORY, 3 * larger * width * _VALUE_SIZE)
        + max(layer_values, head_values) * _VALUE_SIZE,
    )


def _count_values(weight: Weight) -> int:
    codes = max(weight.tensors.values(), key=lambda tensor: tensor.length)
    return math.prod(codes.shape) * _VALUES_PER_ELEMENT.get(codes.dtype, 1)
