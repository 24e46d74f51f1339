"""Whether `pruned/` still holds the experts that the other results describe."""

import msgspec

from hotslice.files import read_json
from hotslice.pipeline.records import find_record
from hotslice.pipeline.results import JobId, Results
from hotslice.pipeline.selection_table import read_selection

# A loader reads these in preference to, or in addition to, the files that hotslice writes.
LOADER_FILES = ("model.safetensors", "hf_quant_config.json", "adapter_config.json")


class ModelOrigin(msgspec.Struct):
    """What a published model was made from."""

    root_digest: str | None  # of its experts' values, as in checksums.json
    source_digest: str  # of the source's headers
    checksums_digest: str  # of the model's SHA256SUMS
    new_ids: dict[str, int]  # the id in the model, by the key of an expert's store entry


def describe_outdated_model(results: Results) -> str | None:
    model = results.pruned_model
    expert_map = model.root / "expert_map.json"
    if not (expert_map.exists() and results.verification.exists() and results.checksums.exists()):
        return None
    try:
        kept = read_json(expert_map, dict[int, list[int]])
        is_current = read_selection(results.verification) in (kept, {})
        if is_current and model.origin.exists():
            is_current = _matches_origin(results, read_json(model.origin, ModelOrigin))
    except (ValueError, LookupError, TypeError):  # `hotslice check` names the modified file.
        return None
    if is_current:
        return None
    return (
        f"{model.root} is out of date: the last run had another selection or source. "
        "Run the `pruned` target to replace it."
    )


def _matches_origin(results: Results, origin: ModelOrigin) -> bool:
    if origin.root_digest is None:  # Format version 1 recorded neither digest.
        return True
    headers = find_record(results, JobId("headers", "source"))
    is_same_source = headers is None or headers[1].output_digest == origin.source_digest
    return is_same_source and read_json(results.checksums)["root"] == origin.root_digest
