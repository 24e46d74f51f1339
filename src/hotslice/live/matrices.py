"""A live weight as a `PackedMatrix`, and its value digest. Codes on a GPU stay there."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from hotslice.checkpoint.mapping import build_matrix
from hotslice.checkpoint.weight import Weight
from hotslice.formats import decoding
from hotslice.formats.definition import DTYPE_NAMES, to_raw_tensor
from hotslice.formats.packed import PackedMatrix, RawTensor
from hotslice.formats.schemes import (
    SCHEMES,
    MalformedWeightError,
    QuantizationSpec,
    UnknownFormatError,
)
from hotslice.live.memory import GPU_CHUNK_SIZE, hash_chunks, hash_tensors, view_as_bytes
from hotslice.live.weights import LiveWeight
from hotslice.verify.backends.cpu import compute_value_digest

_ROW_MAJOR_CODE_ROLES = {scheme.codes.name for scheme in SCHEMES if scheme.packing == "rows"}


def get_decoding_device(live: LiveWeight) -> torch.device:
    """Return the device of the weight's codes if the GPU kernel runs there, else the CPU."""
    device = max(live.tensors.values(), key=lambda tensor: tensor.nbytes).device
    return device if decoding.supports_triton(device) else torch.device("cpu")


def build_live_matrix(live: LiveWeight) -> PackedMatrix | None:
    """Return None if `live` has no format, or has invalid contents, as a reset weight may."""
    if live.weight is None:
        return None
    try:
        device = get_decoding_device(live)
        if decoding.supports_triton(device) and (
            matrix := _build_resident_matrix(live.weight, live.tensors, live.spec, device)
        ):
            return matrix
        stored = {role: to_raw_tensor(tensor) for role, tensor in live.tensors.items()}
        return build_matrix(live.weight, stored, live.spec)
    except (MalformedWeightError, UnknownFormatError):
        return None


def compute_digest(live: LiveWeight) -> str:
    if (values := _get_dense_values(live)) is not None:
        return hash_tensors([values])
    matrix = build_live_matrix(live)
    if matrix is None:
        return hash_tensors([live.tensors[role] for role in sorted(live.tensors)])
    device = get_decoding_device(live)
    if matrix.is_dense and isinstance(codes := matrix.get_row_codes(), torch.Tensor):
        return hash_tensors([codes])
    if matrix.is_dense or not decoding.supports_triton(device):
        return compute_value_digest(matrix)
    chunks = (
        decoding.decode_to_tensor(matrix.slice_rows(chunk), torch.bfloat16, device)
        for chunk in decoding.iter_row_chunks(matrix, GPU_CHUNK_SIZE)
    )
    return hash_chunks(chunks, 2 * len(matrix.rows) * matrix.columns, device)


def _get_dense_values(live: LiveWeight) -> torch.Tensor | None:
    """A view of the weight's rows, if they are stored as they are hashed."""
    weight, tensor = live.weight, live.tensors.get("weight")
    if weight is None or tensor is None or len(live.tensors) > 1 or weight.transposed:
        return None
    if tensor.ndim != 2 or tensor.dtype == torch.float64 or len(tensor) % 2:
        return None
    return tensor[weight.get_row_slice(len(tensor))]


def _build_resident_matrix(
    weight: Weight,
    tensors: Mapping[str, torch.Tensor],
    spec: QuantizationSpec,
    device: torch.device,
) -> PackedMatrix | None:
    """Parse the scales on the host, with a placeholder as codes. None if they need repacking."""
    role = next((role for role in tensors if role in _ROW_MAJOR_CODE_ROLES), None)
    if role is None or tensors[role].dtype == torch.float64 or tensors[role].device != device:
        return None
    if weight.transposed:
        tensors = {r: tensor.T if tensor.ndim == 2 else tensor for r, tensor in tensors.items()}
    stored = {r: to_raw_tensor(tensor) for r, tensor in tensors.items() if r != role}
    # The placeholder's pages are never touched, so they take no memory.
    placeholder = np.empty(tensors[role].nbytes, np.uint8)
    stored[role] = RawTensor(
        DTYPE_NAMES[tensors[role].dtype], tuple(tensors[role].shape), placeholder
    )
    matrix = build_matrix(replace(weight, transposed=False), stored, spec)
    codes: Any = view_as_bytes(tensors[role]).view(matrix.codes.shape)
    return dataclasses.replace(matrix, codes=codes)
