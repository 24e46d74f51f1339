"""Checking a planned model against transformers, before any weight is fetched."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE, ModelConfig
from hotslice.checkpoint.weight import TensorInfo
from hotslice.errors import HotsliceError, escape_unprintable
from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.quantization_config import get_inline_settings
from hotslice.formats.schemes import Shape
from hotslice.modeling.configs import find_transformers_directory, is_registered_model_type
from hotslice.modeling.load_faults import iter_load_faults
from hotslice.modeling.modules import Module, list_modules
from hotslice.modeling.shape_check import WorkerError, compare_shapes, describe_dense_model

_UNCHECKED = "The model was not checked against transformers, because {}."


def check_planned_model(
    source: CheckpointMetadata,
    configs: Mapping[str, dict[str, Any]],
    tensors: Mapping[str, tuple[str, Shape]],
) -> list[str]:
    """Sentences for the summary; none if transformers should load the model correctly.

    `configs` is keyed by file name, and `tensors` gives each dtype and shape. Raises HotsliceError
    for a mismatch of names or shapes that the source does not have too.
    """
    model_config = ModelConfig(
        source.location, configs.get(CONFIG_FILE, {}), configs.get(QUANT_CONFIG_FILE, {})
    )
    if reason := _find_reason_to_skip(source):
        return [_UNCHECKED.format(reason)]

    table = {name: _build_tensor_info(*entry) for name, entry in tensors.items()}
    layout = Layout(table, model_config)
    modules = _list_loaded_modules(layout)
    try:
        report = compare_shapes(
            describe_dense_model(layout, modules),
            describe_dense_model(source.layout, _list_loaded_modules(source.layout)),
        )
    except WorkerError as error:
        return [escape_unprintable(_UNCHECKED.format(error))]
    if report.introduced:
        raise HotsliceError(
            f"transformers would not load the planned model: {report.introduced[0].description}. "
            f"{source.location} does not have this mismatch, so no weight was fetched. Change the "
            "selection or the export settings, or fetch the experts without writing a model."
        )

    settings = get_inline_settings(model_config.sections)
    sentences = [
        f"transformers will not load this model correctly: it {fault}. The source has the same "
        "format, so use the engine that the source was made for."
        for fault in iter_load_faults(settings, modules, report.quantization_methods)
    ]
    # Unused tensors, such as the scales of a KV cache, do not prevent loading.
    if mismatch := next((m for m in report.inherited if m.kind != "unused"), None):
        sentences.append(
            "The model could not be fully checked against transformers, which finds the same "
            f"mismatch in the source: {mismatch.description}."
        )
    return [escape_unprintable(sentence) for sentence in sentences]


def _find_reason_to_skip(source: CheckpointMetadata) -> str | None:
    model_type = source.model_config.config.get("model_type")
    if not (directory := find_transformers_directory()):
        return "it is not installed (`pip install 'hotslice[transformers]'`)"
    if model_type is None:
        return f"{CONFIG_FILE} has no model_type"
    if not is_registered_model_type(model_type, directory):
        return f"the installed version does not know the model_type {model_type!r:.60}"
    if source.layout.layer_count > len(source.tensors):
        return f"{CONFIG_FILE} declares more layers than there are tensors"
    return None


def _list_loaded_modules(layout: Layout) -> list[Module]:
    """transformers ignores multi-token prediction layers."""
    is_mtp = cache(layout.is_mtp)
    return [m for m in list_modules(layout) if not is_mtp(m.name.partition(".experts.")[0])]


def _build_tensor_info(dtype: str, shape: Shape) -> TensorInfo:
    return TensorInfo(dtype, tuple(shape), "", 0, math.prod(shape) * DTYPE_BITS.get(dtype, 8) // 8)
