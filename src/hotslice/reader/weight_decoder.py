"""From the stored tensors of a weight to its values in torch."""

from collections.abc import Mapping
from functools import cached_property

import torch

from hotslice.checkpoint.mapping import build_matrix
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.weight import Weight
from hotslice.errors import HotsliceError
from hotslice.formats.decoding import decode_to_tensor
from hotslice.formats.definition import to_torch_tensor
from hotslice.formats.packed import RawTensor
from hotslice.formats.quantization_config import QuantizationConfig
from hotslice.formats.schemes import MalformedWeightError, UnknownFormatError
from hotslice.reader.weight_finder import get_dense_tensor

Device = torch.device | str | int


class WeightDecoder:
    def __init__(self, model_config: ModelConfig) -> None:
        self._model_config = model_config

    def decode(
        self, weight: Weight, stored: Mapping[str, RawTensor], dtype: torch.dtype, device: Device
    ) -> torch.Tensor:
        """`stored` has the tensors by name. A dense one that needs no conversion is not copied."""
        if not dtype.is_floating_point:
            raise HotsliceError(f"{dtype} cannot hold weights. Give a floating-point `dtype`.")
        if weight.row_layout == "all" and not weight.transposed and get_dense_tensor(weight):
            return to_torch_tensor(stored[weight.tensor_names["weight"]]).to(device, dtype)
        tensors = {role: stored[name] for role, name in weight.tensor_names.items()}
        try:
            matrix = build_matrix(weight, tensors, self._quantization.get_spec(weight.module))
        except (MalformedWeightError, UnknownFormatError) as error:
            raise HotsliceError(
                f"Cannot decode {weight.name}: {error}. `get_tensor` gives what is stored."
            ) from None
        return decode_to_tensor(matrix, dtype, device)

    def __getstate__(self) -> dict[str, object]:
        return {"_model_config": self._model_config}

    @cached_property
    def _quantization(self) -> QuantizationConfig:
        return self._model_config.parse_quantization_config()
