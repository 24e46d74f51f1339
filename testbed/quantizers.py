"""Quantize one [out, in] matrix with the library that defines each format.

    quantized = QUANTIZERS["ct_nvfp4"](weight)
    quantized.tensors       # suffix -> tensor, as an exported checkpoint names them
    quantized.dequantized   # what the same library reads back, in float32
    quantized.config        # the checkpoint's quantization_config

`DEV_QUANTIZERS` run in the development environment; envs/calibration.txt lists what the rest need.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

BLOCK = 128
INT4_GROUP = 128
E2M1_MAX = 6.0
E4M3_MAX = 448.0
# Activation scales never enter a weight's value, so any plausible range will do.
ACTIVATION_PEAK = 8.0
UNQUANTIZED = ["lm_head"]


@dataclass(frozen=True)
class Calibration:
    """What a quantizer knows beyond the matrix. Each uses only the fields that it needs."""

    # The largest magnitude among the matrices that share NVFP4's global scale (gate and up).
    shared_peak: Tensor | None = None
    # The [tokens, in] activations from which GPTQ estimates its Hessian; by default, noise.
    inputs: Tensor | None = None

    def get_peak(self, weight: Tensor) -> Tensor:
        return weight.abs().max() if self.shared_peak is None else self.shared_peak


UNCALIBRATED = Calibration()


@dataclass
class Quantized:
    tensors: dict[str, Tensor]
    config: dict[str, Any]
    decode: Callable[[], Tensor]

    @cached_property
    def dequantized(self) -> Tensor:
        return self.decode().detach().float().contiguous()


def _quantize_compressed_tensors(
    preset: str,
    storage: str,
    weight: Tensor,
    calibration: Calibration = UNCALIBRATED,
    **overrides: Any,
) -> Quantized:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    settings["weights"] |= overrides
    scheme = QuantizationScheme.model_validate(settings | {"format": storage})
    rows, columns = weight.shape
    state = {"weight": weight}
    if preset == "NVFP4":
        peak, input_peak = calibration.get_peak(weight), torch.tensor(ACTIVATION_PEAK)
        state["weight_global_scale"] = generate_gparam(-peak, peak)
        state["input_global_scale"] = generate_gparam(-input_peak, input_peak)
    elif preset == "FP8":
        state["input_scale"] = torch.tensor([ACTIVATION_PEAK / E4M3_MAX], dtype=weight.dtype)

    if scheme.weights.strategy == "tensor":
        groups = weight.reshape(1, -1)
    elif scheme.weights.strategy == "block":
        tiled = weight.reshape(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
        groups = tiled.movedim(1, 2).flatten(-2)
    else:
        groups = weight.reshape(rows, -1, scheme.weights.group_size or columns)
    global_scale = state.get("weight_global_scale")
    scale, state["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, global_scale
    )
    state["weight_scale"] = scale.to(weight.dtype)
    codec = BaseCompressor.get_value_from_registry(storage)
    tensors = codec.compress(state, scheme)

    def decode() -> Tensor:
        # The library computes in the dtype of the scales, except for NVFP4, which it rounds to
        # BF16 unless its two steps are called apart.
        if preset == "NVFP4":
            codes = unpack_fp4_from_uint8(tensors["weight_packed"], rows, columns, torch.float32)
            scales = tensors["weight_scale"].float()
            return dequantize(codes, scales, args=scheme.weights, global_scale=global_scale)
        wide = {k: v.float() if v.dtype == weight.dtype else v for k, v in tensors.items()}
        return codec.decompress(wide, scheme)["weight"]

    return Quantized(tensors, _build_compressed_tensors_config(scheme), decode)


def _build_compressed_tensors_config(scheme: Any) -> dict[str, Any]:
    from compressed_tensors import ModelCompressor, QuantizationConfig

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=scheme.format,
        ignore=UNQUANTIZED,
        quantization_status="compressed",
    )
    with tempfile.TemporaryDirectory() as directory:
        ModelCompressor(quantization_config=config).update_config(directory)
        return json.loads(Path(directory, "config.json").read_text())["quantization_config"]


def _quantize_transformers_fp8(
    scale_format: str, weight: Tensor, calibration: Calibration = UNCALIBRATED
) -> Quantized:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    if any(size % BLOCK for size in weight.shape):
        raise ValueError(f"transformers quantizes whole {BLOCK} x {BLOCK} blocks only")
    config = FineGrainedFP8Config(scale_fmt=scale_format)
    quantizer: Any = SimpleNamespace(quantization_config=config)
    named = Fp8Quantize(quantizer).convert({"linear.weight": weight})  # type: ignore[arg-type]
    tensors = {name.removeprefix("linear."): tensor for name, tensor in named.items()}
    dequantize = Fp8Dequantize(quantizer)._dequantize_one
    decode = partial(dequantize, tensors["weight"], tensors["weight_scale_inv"], torch.float32)
    return Quantized(tensors, config.to_dict(), decode)


def import_modelopt() -> None:
    """Import ModelOpt, or skip the test. It uses `torch.jit.script`, which torch has removed."""
    pytest.importorskip("modelopt")
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        import_module("modelopt.torch.quantization")


def _build_modelopt_config(algorithm: str, group_size: int | None = None) -> dict[str, Any]:
    import_modelopt()
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    details = {"quant_algo": algorithm, "group_size": group_size, "exclude_modules": UNQUANTIZED}
    producer = {"name": "modelopt", "version": version("nvidia-modelopt")}
    return convert_hf_quant_config_format({"producer": producer, "quantization": details})


def _quantize_modelopt_nvfp4(weight: Tensor, calibration: Calibration = UNCALIBRATED) -> Quantized:
    import_modelopt()
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    global_scale = NVFP4QTensor.get_weights_scaling_factor_2(calibration.get_peak(weight))
    packed, scale, _ = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=global_scale)
    tensors = {
        "weight": packed._quantized_data,
        "weight_scale": scale,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(ACTIVATION_PEAK / (E2M1_MAX * E4M3_MAX)),
    }
    scales = {"scale": scale, "double_scale": global_scale, "block_sizes": {-1: 16}}
    decode = partial(packed.dequantize, torch.float32, **scales)
    return Quantized(tensors, _build_modelopt_config("NVFP4", 16), decode)


def _quantize_modelopt_mx(
    bits: int, weight: Tensor, calibration: Calibration = UNCALIBRATED
) -> Quantized:
    import_modelopt()
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor

    packed, scale = (
        MXFP4QTensor.quantize(weight, 32) if bits == 4 else MXFP8QTensor.quantize(weight)
    )
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.reshape(len(weight), -1)}
    decode = partial(packed.dequantize, torch.float32, scale=scale, block_sizes={-1: 32})
    return Quantized(tensors, _build_modelopt_config(f"MXFP{bits}", 32), decode)


def _quantize_modelopt_fp8(
    granularity: str, weight: Tensor, calibration: Calibration = UNCALIBRATED
) -> Quantized:
    import_modelopt()
    from modelopt.torch.quantization.qtensor import FP8QTensor

    blocks = {-2: BLOCK, -1: BLOCK} if granularity == "block" else None
    axis = 0 if granularity == "channel" else None
    packed, scale = FP8QTensor.quantize(weight.float(), axis=axis, block_sizes=blocks)
    tensors = {"weight": packed._quantized_data}
    if granularity == "block":
        tensors["weight_scale"] = scale[:, None, :, None]
        config = _build_modelopt_config("FP8_PB_WO", BLOCK)
    elif granularity == "channel":
        tensors["weight_scale"] = scale.flatten()
        config = _build_modelopt_config("FP8_PER_CHANNEL_PER_TOKEN")
    else:
        tensors["weight_scale"] = scale.reshape(())
        tensors["input_scale"] = torch.tensor(ACTIVATION_PEAK / E4M3_MAX)
        config = _build_modelopt_config("FP8")
    decode = partial(packed.dequantize, torch.float32, scale=scale, block_sizes=blocks)
    return Quantized(tensors, config, decode)


def _quantize_torchao_mxfp4(weight: Tensor, calibration: Calibration = UNCALIBRATED) -> Quantized:
    """The MX specification's own rule: scales round down, so a group's largest values may clip.

    torchao exports no plain tensors, so the names and config are compressed-tensors' for MXFP4.
    """
    from compressed_tensors.quantization import preset_name_to_scheme
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

    element = torch.float4_e2m1fn_x2
    scale, packed = to_mx(weight, element, 32, ScaleCalculationMode.FLOOR)
    tensors = {
        "weight_packed": packed.view(torch.uint8),
        "weight_scale": scale.view(torch.uint8).reshape(len(weight), -1),
    }
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    scheme.format = "mxfp4-pack-quantized"
    decode = partial(to_dtype, packed, scale, element, 32, torch.float32)
    return Quantized(tensors, _build_compressed_tensors_config(scheme), decode)


def _register_empty_package(package: str) -> None:
    """Make a package's modules importable without running its __init__.

    Those of AutoAWQ and AutoGPTQ import model wrappers that need transformers 4.
    """
    spec = find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"{package} is missing; see envs/calibration.txt", name=package)
    sys.modules.setdefault(package, module_from_spec(spec))


def _build_linear(weight: Tensor, dtype: torch.dtype) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight.to(dtype, copy=True), requires_grad=False)
    return linear


@cache
def _create_awq_quantizer() -> Any:
    _register_empty_package("awq")
    _register_empty_package("awq.models")
    # Neither is used here: one needs `datasets`, the other transformers 4.
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()
    from awq.quantize.quantizer import AwqQuantizer

    # The constructor needs a whole model and a data set; the numeric methods need only these.
    quantizer = AwqQuantizer.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size = 4, INT4_GROUP
    quantizer.zero_point = quantizer.duo_scaling = True
    quantizer.max_chunk_memory, quantizer.n_parallel_calib_samples = 2**30, None
    return quantizer


def _quantize_awq(weight: Tensor, calibration: Calibration = UNCALIBRATED) -> Quantized:
    """Rounding and packing, which follow `compute_awq_factors` and `apply_awq_clipping`."""
    quantizer = _create_awq_quantizer()
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    rounded, scales, zeros = quantizer.pseudo_quantize_tensor(weight.half())
    packed = WQLinear_GEMM.from_linear(
        _build_linear(rounded, torch.float16), 4, INT4_GROUP, scales=scales.T, zeros=zeros.T
    )
    return Quantized(
        {suffix: tensor.contiguous() for suffix, tensor in packed.state_dict().items()},
        AwqConfig(q_group_size=INT4_GROUP).to_transformers_dict(),
        lambda: (
            dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, INT4_GROUP).T
        ),
    )


def compute_awq_factors(weight: Tensor, inputs: Tensor) -> Tensor:
    """The factor per input channel that AutoAWQ's search multiplies into `weight`."""
    linear = _build_linear(weight, torch.float32)
    # The search backs the weight up with .cpu(), which on a CPU is no copy.
    linear.register_state_dict_post_hook(
        lambda _module, state, *_: state.update(weight=state["weight"].clone())
    )
    return _create_awq_quantizer()._search_best_scale(linear, linear, [linear], inputs.float())[-1]


def apply_awq_clipping(weight: Tensor, inputs: Tensor, tokens: int = 64) -> Tensor:
    """`weight` with each group clamped to the range that AutoAWQ's search picks."""
    weight = weight.float()
    limit = _create_awq_quantizer()._compute_best_clip(
        weight, inputs.float(), n_sample_token=tokens
    )
    return weight.reshape(len(weight), -1, INT4_GROUP).clamp(-limit, limit).reshape(weight.shape)


def _quantize_gptq(
    weight: Tensor, calibration: Calibration = UNCALIBRATED, *, symmetric: bool, act_order: bool
) -> Quantized:
    _register_empty_package("auto_gptq")
    _register_empty_package("auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ
    from transformers import GPTQConfig

    rows, columns = weight.shape
    inputs = calibration.inputs
    if inputs is None:
        inputs = torch.randn(4 * columns, columns, generator=torch.Generator().manual_seed(0))
    linear = _build_linear(weight, torch.float16)
    gptq = GPTQ(linear)
    gptq.quantizer.configure(bits=4, perchannel=True, sym=symmetric)
    gptq.add_batch(inputs, None)
    with mock.patch.object(torch.cuda, "synchronize"):  # Called even when there is no GPU.
        solution = gptq.fasterquant(percdamp=0.01, group_size=INT4_GROUP, actorder=act_order)
    packed = QuantLinear(4, INT4_GROUP, columns, rows, bias=False)
    packed.pack(linear, *solution)
    config = GPTQConfig(
        bits=4,
        group_size=INT4_GROUP,
        damp_percent=0.01,
        sym=symmetric,
        desc_act=act_order,
        act_group_aware=False,
    )
    # The library has no dequantizer apart from the layer's forward pass.
    return Quantized(
        dict(packed.state_dict()), config.to_dict(), lambda: packed.float()(torch.eye(columns)).T
    )


_ct_int4 = partial(_quantize_compressed_tensors, "W4A16", "pack-quantized")
_ct_int8 = partial(_quantize_compressed_tensors, "W8A8", "int-quantized")
_ct_int8_packed = partial(_quantize_compressed_tensors, "W8A16", "pack-quantized")

DEV_QUANTIZERS: dict[str, Callable[..., Quantized]] = {
    "ct_nvfp4": partial(_quantize_compressed_tensors, "NVFP4", "nvfp4-pack-quantized"),
    "ct_mxfp4": partial(_quantize_compressed_tensors, "MXFP4", "mxfp4-pack-quantized"),
    "ct_mxfp8": partial(_quantize_compressed_tensors, "MXFP8", "mxfp8-quantized"),
    "ct_fp8_tensor": partial(_quantize_compressed_tensors, "FP8", "float-quantized"),
    "ct_fp8_channel": partial(_quantize_compressed_tensors, "FP8_DYNAMIC", "float-quantized"),
    "ct_fp8_block": partial(_quantize_compressed_tensors, "FP8_BLOCK", "float-quantized"),
    "ct_int4_g32": partial(_ct_int4, group_size=32),
    "ct_int4_g128": _ct_int4,
    "ct_int4_asym": partial(_quantize_compressed_tensors, "W4A16_ASYM", "pack-quantized"),
    "ct_int4_channel": partial(_ct_int4, strategy="channel", group_size=None),
    "ct_int8_channel": _ct_int8,
    "ct_int8_tensor_asym": partial(_ct_int8, strategy="tensor", symmetric=False),
    "ct_int8_g32_asym": partial(_ct_int8, strategy="group", group_size=32, symmetric=False),
    "ct_int8_packed_g32": partial(_ct_int8_packed, strategy="group", group_size=32),
    "ct_int8_packed_channel_asym": partial(
        _ct_int8_packed, strategy="channel", group_size=None, symmetric=False
    ),
    "fp8_block": partial(_quantize_transformers_fp8, "float"),
    "fp8_block_ue8m0": partial(_quantize_transformers_fp8, "ue8m0"),
}
QUANTIZERS: dict[str, Callable[..., Quantized]] = DEV_QUANTIZERS | {
    "modelopt_nvfp4": _quantize_modelopt_nvfp4,
    "modelopt_mxfp4": partial(_quantize_modelopt_mx, 4),
    "modelopt_mxfp8": partial(_quantize_modelopt_mx, 8),
    "modelopt_fp8_tensor": partial(_quantize_modelopt_fp8, "tensor"),
    "modelopt_fp8_channel": partial(_quantize_modelopt_fp8, "channel"),
    "modelopt_fp8_block": partial(_quantize_modelopt_fp8, "block"),
    "torchao_mxfp4": _quantize_torchao_mxfp4,
    "awq_int4": _quantize_awq,
    "gptq_int4_sym": partial(_quantize_gptq, symmetric=True, act_order=False),
    "gptq_int4_asym": partial(_quantize_gptq, symmetric=False, act_order=True),
}
