"""`export.dtype`: every weight as one dense tensor, under the name that transformers loads."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import CONFIG_FILE, ModelConfig, find_config_sections
from hotslice.checkpoint.module_kinds import classify_module, find_declaration_kind
from hotslice.checkpoint.weight import Weight
from hotslice.errors import HotsliceError
from hotslice.export.renumbering import get_subsections
from hotslice.export.variant import Arrangement, Configs, ModelVariant, OutputTensor, Piece
from hotslice.formats.dtypes import DTYPE_BITS, TORCH_NAMES
from hotslice.formats.identification import identify_format
from hotslice.formats.schemes import (
    AUXILIARY_ROLES,
    FLOAT_DTYPES,
    MalformedWeightError,
    UnknownFormatError,
)
from hotslice.modeling.configs import remove_quantization

# The quantization parameters of activations and of the KV cache, which belong to no weight.
ACTIVATION_PARAMETER = re.compile(
    r"\.(?:[qkv]|kv|prob|input|input_global|output|activation)_(?:scale|zero_point)$"
    r"|_quantizer\.\w+$|\.[kv]_proj\.[kv]_bias$"
)
_DTYPES_BY_NAME = {name: dtype for dtype, name in TORCH_NAMES.items()}
_INDEX_DTYPES = ("I64", "BOOL", "C64")  # No format stores codes in these.
_INTEGER_BUFFER = re.compile(r"tid2eid|_ids$|mask|indices|\.bias$")
_ONLINE_TRANSFORM = re.compile(r'"location": "(?!weight_)')


def dequantize_variant(
    variant: ModelVariant, model_configs: Sequence[ModelConfig], dtype_name: str
) -> ModelVariant:
    """`model_configs` has each checkpoint's. Raises HotsliceError for an unknown format."""
    planner = _Planner(variant, model_configs, _DTYPES_BY_NAME[dtype_name])
    for weight in group_weights(variant.layout):
        if weight.row_layout not in ("second", "odd"):  # Fused gate and up are one module.
            planner.add_weight(weight)
    return variant.derive(planner.tensors, _build_dense_configs(variant.configs, dtype_name))


class _Planner:
    def __init__(
        self, variant: ModelVariant, model_configs: Sequence[ModelConfig], dtype: str
    ) -> None:
        self.tensors: dict[str, OutputTensor] = {}
        self._stored, self._layout, self._dtype = variant.tensors, variant.layout, dtype
        self._locations = [model_config.location for model_config in model_configs]
        self._configs = [model_config.parse_quantization_config() for model_config in model_configs]
        self._is_float32_model = _find_main_dtype(variant.layout) == "F32"
        for location, config in zip(self._locations, self._configs, strict=True):
            if _ONLINE_TRANSFORM.search(json.dumps(config.settings.get("transform_config"))):
                raise HotsliceError(
                    f"{location} rotates its activations at run time (`transform_config`), which "
                    "a dense model cannot do. Remove `export.dtype`."
                )

    def add_weight(self, weight: Weight) -> None:
        names = {
            role: name if name in self._stored else name.rpartition(".")[0]  # A stack's slice.
            for role, name in weight.tensor_names.items()
        }
        stored = {role: name for role, name in names.items() if role not in AUXILIARY_ROLES}
        if stored.keys() == {"weight"} and not self._holds_codes(weight, stored["weight"]):
            for name in names.values():
                self._add_dense(name)
            return
        if "bias" in names:
            self._add_dense(names["bias"])
        if stored:
            self._add_quantized(weight, stored)

    def _holds_codes(self, weight: Weight, name: str) -> bool:
        """Whether a lone tensor is part of a quantized weight, and not a parameter or a buffer."""
        tensor = self._stored[name]
        if tensor.dtype in (*FLOAT_DTYPES, *_INDEX_DTYPES) or len(tensor.shape) < 2:
            return False
        is_module = weight.name != weight.module
        is_declared = bool(self._configs[tensor.checkpoint].settings)
        return bool(tensor.length) and (
            is_module or (is_declared and not _INTEGER_BUFFER.search(name))
        )

    def _add_dense(self, name: str) -> None:
        tensor = self._stored[name]
        # In an unquantized checkpoint, such a name is a parameter of the model.
        if ACTIVATION_PARAMETER.search(name) and self._configs[tensor.checkpoint].settings:
            return
        if tensor.dtype in FLOAT_DTYPES and not (tensor.dtype == "F32" and self._needs_f32(name)):
            tensor = replace(tensor, dtype=self._dtype, length=self._get_length(tensor.shape))
        self.tensors[name] = tensor

    def _needs_f32(self, name: str) -> bool:
        """A 16-bit model stores a tensor in float32 only where the precision matters."""
        return not self._is_float32_model or classify_module(self._layout, name).kind == "router"

    def _add_quantized(self, weight: Weight, names: dict[str, str]) -> None:
        checkpoint = self._stored[next(iter(names.values()))].checkpoint
        kind = find_declaration_kind(self._layout, weight) or "Linear"
        spec = self._configs[checkpoint].get_spec(weight.module, kind)
        try:
            stored_format = identify_format(weight.get_upright_tensors(), spec)
        except (MalformedWeightError, UnknownFormatError) as error:
            raise HotsliceError(
                f"Cannot dequantize {weight.module!r:.200} of {self._locations[checkpoint]}: "
                f"{error}. Remove `export.dtype`, or use a format that docs/formats.md lists."
            ) from None

        # gpt-oss stores its codes [out, in], and its dense experts [in, out].
        transposes = weight.transposed or "blocks" in names
        shape: tuple[int, ...] = stored_format.shape[:: -1 if transposes else 1]
        name = names.get("weight", f"{weight.module}.weight")
        codes = stored_format.scheme.codes.name
        if weight.key and names[codes] != weight.tensor_names[codes]:
            layer = self._layout.layers[weight.key.layer]
            count = layer.stacked_count
            shape = (count * shape[0], shape[1]) if layer.is_flattened else (count, *shape)
            name = names.get("weight", weight.module if ".experts." in name else name)
        arrangement = Arrangement(stored_format.shape, False, True) if transposes else None
        empty = OutputTensor(self._dtype, shape, self._get_length(shape), [], arrangement)
        piece = Piece({r: weight.tensors[r] for r in names}, checkpoint, spec, weight.transposed)
        self.tensors.setdefault(name, empty).pieces.append(piece)

    def _get_length(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * DTYPE_BITS[self._dtype] // 8


def _find_main_dtype(layout: Layout) -> str | None:
    """The float dtype that most bytes of the dense weights have."""
    sizes: Counter[str] = Counter()
    for name, tensor in layout.tensors.items():
        if tensor.dtype in FLOAT_DTYPES and name.endswith(".weight"):
            sizes[tensor.dtype] += tensor.length
    return max(sizes, key=sizes.__getitem__, default=None)


def _build_dense_configs(configs: Configs, dtype_name: str) -> Configs:
    if CONFIG_FILE not in configs:
        return {}
    config = remove_quantization(configs[CONFIG_FILE])
    for section in find_config_sections(config):
        section.pop("expert_dtype", None)
        for settings in (section, *get_subsections(section, *section)):
            settings |= dict.fromkeys(settings.keys() & {"dtype", "torch_dtype"}, dtype_name)
    return {CONFIG_FILE: config | {"dtype": dtype_name}}
