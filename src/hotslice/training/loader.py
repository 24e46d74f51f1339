"""The steps of loading a training checkpoint, in order."""

import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotslice.errors import HotsliceError
from hotslice.training.documents import get_field, read_mapping
from hotslice.training.metadata import read_saved_items
from hotslice.training.provenance import check_code_root, collect_provenance
from hotslice.training.run_directory import CONFIG, TRAIN_METADATA, RunDirectory
from hotslice.training.tokenizer import count_tokens, find_tokenizer_name, load_tokenizer
from hotslice.training.weights import load_weights

PathName = str | os.PathLike[str]

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("fp64", "float64"), torch.float64),
}


@dataclass(frozen=True)
class TrainingCheckpoint:
    """A model in eval mode, its tokenizer, the run's `all_config.yaml` and what was loaded."""

    model: nn.Module
    tokenizer: Any
    config: dict[str, Any]
    info: dict[str, Any]


def load_training_checkpoint(
    path: PathName,
    build_model: Callable[[dict[str, Any], dict[str, Any]], nn.Module],
    *,
    epoch: int | None = None,
    config_dir: PathName | None = None,
    device: str | int | torch.device = "cpu",
    param_dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    code_root: PathName | Iterable[PathName] | None = None,
    env: Iterable[str] | None = None,
) -> TrainingCheckpoint:
    """Load the weights under `model.` in one process, however many ranks wrote them.

    Args:
        path: A run directory, a snapshot or archive of one, or a bare checkpoint directory.
        build_model: Makes the unsharded model from `all_config.yaml` and `train_metadata.yaml`.
        epoch: The N of `fsdp2_epoch_N`; by default the highest.
        config_dir: Where to read the two configs instead.
        device: The default device while `build_model` runs, and the model's afterwards.
        param_dtype: For parameters, not buffers; by default the run's `fwd_bwd_dtype`.
        tokenizer: A path, Hub id or tokenizer; by default the one in `tokenizer_info`.
        code_root: The directory, or directories, that the model's classes must come from.
        env: Environment variables to record in the provenance.

    Example:
        >>> loaded = load_training_checkpoint("runs/tiny", lambda config, _: Model(config))
        >>> logits = loaded.model(tokens)
    """
    device = _resolve_device(device)
    run = RunDirectory.find(Path(path).expanduser(), epoch)
    with run.guard_against_changes() as step:
        config_directory = run.find_config_directory(
            Path(config_dir).expanduser() if config_dir else None
        )
        config = read_mapping(config_directory / CONFIG) if config_directory else {}
        metadata = read_mapping(config_directory / TRAIN_METADATA) if config_directory else {}

        def get_setting(key: str, kind: Any) -> Any:
            value = get_field(metadata, key, kind, f"{config_directory}/{TRAIN_METADATA}")
            return (
                get_field(config, key, kind, f"{config_directory}/{CONFIG}")
                if value is None
                else value
            )

        run_dtype, max_seq_len = get_setting("fwd_bwd_dtype", str), get_setting("max_seq_len", int)
        dtype = _parse_dtype(param_dtype or run_dtype)
        items = read_saved_items(run.weights)

        if tokenizer is None and config_directory:
            tokenizer = find_tokenizer_name(metadata, config_directory)
        tokenizer_path = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
        if tokenizer_path is not None:
            tokenizer = load_tokenizer(tokenizer_path)
        tokenizer_len = None if tokenizer is None else count_tokens(tokenizer)
        vocab_size = get_setting("vocab_size", int)
        _check_vocab_size(tokenizer_len, vocab_size, config_directory)

        with device:
            model = build_model(copy.deepcopy(config), copy.deepcopy(metadata))
        if not isinstance(model, nn.Module):
            raise HotsliceError(
                f"build_model returned a {type(model).__name__}. Return a torch.nn.Module."
            )
        if vocab_size is None:
            model_vocab_size = getattr(getattr(model, "config", model), "vocab_size", None)
            _check_vocab_size(tokenizer_len, model_vocab_size, "the model")
        if code_root is not None:
            check_code_root(model, [Path(r).expanduser().resolve() for r in _to_list(code_root)])
        loaded = load_weights(model, run.weights, items, dtype, device)
    model.eval()

    info = {
        "epoch": run.epoch,
        "step": step,
        "run_name": get_setting("run_name", Any),
        "max_seq_len": max_seq_len,
        "path": str(Path(path).expanduser().resolve()),
        "weights_dir": str(run.weights),
        "config_dir": config_directory and str(config_directory),
        "fwd_bwd_dtype": run_dtype,
        "param_dtype": dtype and _format_dtype(dtype),
        "saved_dtypes": sorted(map(_format_dtype, loaded.saved_dtypes)),
        "tokenizer_path": tokenizer_path,
        "tokenizer_len": tokenizer_len,
        "unused_keys": loaded.unused_keys,
        "num_params": sum(parameter.numel() for parameter in model.parameters()),
        "provenance": collect_provenance(model, _to_list(env or ()), device),
    }
    return TrainingCheckpoint(model, tokenizer, config, info)


def _check_vocab_size(token_count: int | None, vocab_size: object, origin: object) -> None:
    if token_count is not None and isinstance(vocab_size, int) and token_count > vocab_size:
        raise HotsliceError(
            f"The tokenizer has {token_count} tokens, more than the vocab_size of {vocab_size} in "
            f"{origin}. Pass the one that the run used as tokenizer=."
        )


def _resolve_device(device: str | int | torch.device) -> torch.device:
    try:
        resolved = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise HotsliceError(f"device={device!r} is not usable ({reason}). Try 'cpu'.") from None
    if resolved.type == "meta":
        raise HotsliceError("The meta device cannot hold weights. Pass device='cpu' or a GPU.")
    return resolved


def _parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    if (name := _format_dtype(dtype).lower()) not in _DTYPES:
        raise HotsliceError(
            f"{dtype!r} is not a dtype for parameters. Pass param_dtype='bf16', 'fp16' or 'fp32'."
        )
    return _DTYPES[name]


def _format_dtype(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _to_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | os.PathLike) else list(items)
