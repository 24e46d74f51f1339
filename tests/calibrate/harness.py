"""Calling the calibration library, and computing its results with hooks on a whole model."""

import random
from itertools import batched

import torch
from torch.nn import functional

from hotslice.calibrate.calibration import calibrate_model
from hotslice.calibrate.candidates import SelectionRequest
from hotslice.calibrate.datasets import Dataset
from hotslice.calibrate.devices import ComputeSettings
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.selection.inventory import Inventory
from hotslice.storage.location import parse_location
from hotslice.storage.store import Store
from testbed.tiny_oracles import mask_routers

# Small enough that a few short sequences need several batches, several tiles, and files.
SMALL_CPU = ComputeSettings(torch.device("cpu"), torch.float32, 100, 40, 30_000)


def generate_sequences(lengths, seed):
    generator = random.Random(seed)
    return [[generator.randrange(3, 100) for _ in range(length)] for length in lengths]


DATASET = Dataset(
    {"code": generate_sequences([48, 40, 33], 0), "chat": generate_sequences([20], 1)},
    {"legal": generate_sequences([32, 27], 2)},
)
CALIBRATION_SEQUENCES = [*DATASET.calibration["code"], *DATASET.calibration["chat"]]


def run_calibration(
    source, directory, *, dataset=DATASET, compute=SMALL_CPU, selection=None, **options
):
    """`selection` holds the arguments of a `SelectionRequest`."""
    metadata = CheckpointMetadata(*read_index_and_headers(parse_location(source)))
    layout, store = metadata.layout, Store(directory / "store")
    layout.require_experts()
    inventory = Inventory(
        {layer: layout.get_expert_sizes(layer) for layer in layout.layers},
        layout.mtp_layers,
        layout.layer_count,
        group_count=layout.model_config.group_count or 1,
        top_k=layout.model_config.top_k or 1,
    )
    request = selection and SelectionRequest(inventory, **selection)
    with WeightReader(metadata.location, metadata.files, store) as reader:
        return calibrate_model(
            layout, reader, store, dataset, directory / "work", compute, request=request, **options
        )


def tabulate_scores(scores):
    """[layers, experts, (token_count, gate_sum, reap, energy)]"""
    return torch.tensor(
        [
            [(s.token_count, s.gate_sum, s.reap, s.energy) for s in scores[layer].values()]
            for layer in sorted(scores)
        ],
        dtype=torch.float64,
    )


def compute_expected_scores(model, run_sequence=None, sequences=CALIBRATION_SEQUENCES):
    """The same table from the whole model, with each expert isolated by zeroing other weights."""
    observations = {}

    def observe_experts(module, arguments, _):
        hidden_states, ids, weights = arguments
        for expert in range(len(module.down_proj)):
            own_weights = weights * (ids == expert)
            output = module.forward(hidden_states, ids, own_weights)
            record_expert(module, expert, own_weights.sum(-1), output)

    def observe_llama4(block, arguments, _):
        hidden_states = arguments[0].flatten(0, 1)
        gates = block.router(hidden_states)[0].T
        outputs = block.experts(gates[..., None] * hidden_states).view(*gates.shape, -1)
        for expert in range(len(gates)):
            record_expert(block, expert, gates[expert], outputs[expert])

    def record_expert(module, expert, gates, outputs):
        pairs = torch.stack([gates.flatten(), outputs.norm(dim=-1).flatten()], 1).double()
        observations.setdefault(module, {}).setdefault(expert, []).append(pairs[pairs[:, 0] != 0])

    hooks = [
        module.register_forward_hook(observe_experts if is_standard else observe_llama4)
        for name, module in model.named_modules()
        if (is_standard := hasattr(module, "has_gate") and "shared" not in name)
        or type(module).__name__ == "Llama4TextMoe"
    ]
    for ids in sequences:
        (run_sequence or compute_log_probabilities)(model, ids)
    for hook in hooks:
        hook.remove()

    def summarize_expert(pairs):
        gates, norms = torch.cat(pairs).T
        return len(gates), gates.sum(), norms.sum() / max(len(gates), 1), norms.square().sum()

    table = [list(map(summarize_expert, layer.values())) for layer in observations.values()]
    return torch.tensor(table, dtype=torch.float64)


@torch.no_grad()
def compute_log_probabilities(model, ids):
    """For each token but the last: the distribution of the next one."""
    model = getattr(model, "thinker", model)
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits
    return logits[0, :-1].double().log_softmax(-1)


def compute_expected_loss(model, kept, sequences):
    """(perplexity before, perplexity after, KL, top-1 agreement) with the other experts masked."""
    before = torch.cat([compute_log_probabilities(model, ids) for ids in sequences])
    with mask_routers(model, kept):
        after = torch.cat([compute_log_probabilities(model, ids) for ids in sequences])
    targets = torch.tensor([token for ids in sequences for token in ids[1:]])
    return (
        functional.nll_loss(before, targets).exp().item(),
        functional.nll_loss(after, targets).exp().item(),
        functional.kl_div(after, before, reduction="batchmean", log_target=True).item(),
        (before.argmax(1) == after.argmax(1)).double().mean().item(),
    )


def select_best(scores, field, count, group_count=1):
    """The best `count` experts of each layer, in equal numbers from each router group."""

    def select_in_layer(experts):
        groups = batched(experts, len(experts) // group_count)
        ranked = (sorted(ids, key=lambda e: -getattr(experts[e], field)) for ids in groups)
        return sorted(expert for ids in ranked for expert in ids[: count // group_count])

    return {layer: select_in_layer(experts) for layer, experts in scores.items()}


def measure_fetched_share(hub, directory):
    """The tensor bytes that `hub` has served, as a share of those in the directory's one shard."""
    content = (directory / "model.safetensors").read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    ranges = ((r, r.range.removeprefix("bytes=").split("-")) for r in hub.log if r.range)
    sent = sum(request.sent for request, (start, _) in ranges if int(start) >= data_start)
    return sent / (len(content) - data_start)
