"""A model as transformers builds it before it reads a weight, and how tensors load into it."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, get_hf_quantizer
from transformers.utils.loading_report import LoadStateDictInfo

from hotslice.formatting import format_single_line

QUANTIZATION_METHODS = sorted(AUTO_QUANTIZER_MAPPING)


class Route(NamedTuple):
    """The parameter that a stored tensor is loaded into."""

    target: str
    pattern: str | None  # the source pattern of its converter, if it has one


class MetaModel:
    def __init__(self, directory: Path, trust_remote_code: bool) -> None:
        config = transformers.AutoConfig.from_pretrained(
            directory, trust_remote_code=trust_remote_code
        )
        # A config can name kernels on the Hub here, which are code.
        config._attn_implementation = config._experts_implementation = "eager"
        self.quantizer, config, device_map = get_hf_quantizer(config, None, None, True, {})
        dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.bfloat16
        with torch.device("meta"):
            self.model = build_model(config, dtype, trust_remote_code)
            if self.quantizer:
                self.quantizer.preprocess_model(
                    model=self.model, dtype=dtype, device_map=device_map, checkpoint_files=[]
                )
        self.parameters: dict[str, torch.Tensor] = self.model.state_dict()
        self.loader = Loader(self.model, self.parameters, self.quantizer)
        unpacked = {name.removesuffix("_packed"): value for name, value in self.parameters.items()}
        self.dense_loader = Loader(self.model, unpacked)

    def filter_ignored_keys(self, missing: set[str], unused: set[str]) -> tuple[set[str], set[str]]:
        """The names, without those that the model allows to be missing or unused."""
        tied = self.model.all_tied_weights_keys.items()
        shared = {name for pair in tied if not set(pair) <= missing for name in pair}
        info = LoadStateDictInfo(missing - shared, set(unused), set(), [], {}, set())
        self.model._adjust_missing_and_unexpected_keys(info)
        return info.missing_keys, info.unexpected_keys

    def get_scheme(self, module: str) -> Any:
        """compressed-tensors' scheme for a module, if it has one."""
        return getattr(self.model.get_submodule(module), "quantization_scheme", None)

    def decompress(self, module: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The weight that compressed-tensors makes of `tensors` on the first forward pass."""
        from compressed_tensors.compressors import BaseCompressor

        scheme, state = self.get_scheme(module), {}
        for name, tensor in tensors.items():
            cast = tensor.is_floating_point()
            state[name.rpartition(".")[2]] = (
                tensor.to(self.parameters[name].dtype) if cast else tensor
            )
        compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
        return compressor.decompress(state, scheme)["weight"]


class Loader:
    """transformers' renamings and conversions; with no quantizer, those for dense weights.

    `steps` replaces the conversions that transformers lists for `model`.
    """

    def __init__(
        self,
        model: Any,
        parameters: dict[str, torch.Tensor],
        quantizer: Any = None,
        *,
        steps: Sequence[Any] | None = None,
    ) -> None:
        self._model, self._parameters = model, parameters
        self._quantizer = quantizer
        if steps is None:
            steps = get_model_conversion_mapping(model, None, quantizer)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._by_pattern = {p: step for step in self._converters for p in step.source_patterns}

    def find_route(self, name: str) -> Route | None:
        """None if transformers would not load the tensor."""
        context = self._model.base_model_prefix, self._parameters
        route = Route(*rename_source_key(name, self._renamings, self._converters, *context))
        if route.target in self._parameters:
            return route
        return Route(name, None) if name in self._parameters else None

    def list_filled_parameters(self, route: Route) -> Iterable[str]:
        """The parameters that a route fills: several, if its converter splits a tensor."""
        if route.pattern is None:
            return [route.target]
        patterns = self._by_pattern[route.pattern].target_patterns
        return [route.target.replace(patterns[0], pattern) for pattern in patterns]

    def convert(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The parameters that transformers makes of some stored tensors."""
        parameters: dict[str, torch.Tensor] = {}
        steps: dict[str, Any] = {}
        for name in sorted(tensors, key=dot_natural_key):
            if (route := self.find_route(name)) is None:
                continue
            if route.pattern is None:
                parameters[route.target] = tensors[name]
                continue
            if route.target not in steps:
                steps[route.target] = deepcopy(self._by_pattern[route.pattern])
            steps[route.target].add_tensor(route.target, name, route.pattern, tensors[name])
        for target, step in steps.items():
            converted = step.convert(
                target, model=self._model, config=self._model.config, hf_quantizer=self._quantizer
            )
            parameters |= {k: v[0] if isinstance(v, list) else v for k, v in converted.items()}
        return parameters


def summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {format_single_line(error)}"


def build_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_native = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    if is_native and not (trust_remote_code and getattr(config, "auto_map", None)):
        return named._from_config(config, dtype=dtype)  # type: ignore[union-attr]
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, trust_remote_code=trust_remote_code
    )
