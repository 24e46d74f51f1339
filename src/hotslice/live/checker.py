"""Checking that a weight update or a reload took effect."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import distributed, nn

from hotslice.errors import HotsliceError
from hotslice.formatting import format_count
from hotslice.live.comparison import find_differences
from hotslice.live.errors import WeightMismatch
from hotslice.live.matrices import compute_digest
from hotslice.live.memory import NoiseWriter
from hotslice.live.state import ModelState, read_state
from hotslice.live.weights import find_weights
from hotslice.verify.digests import compute_root_digest

# Each thread may hold a host copy of one weight.
MAX_HASHING_THREADS = 8
# Bytes. Passing a smaller weight to a thread costs more than hashing it.
MIN_THREADED_SIZE = 256 << 10


class WeightChecker:
    """Snapshot a model, overwrite it, reload it, and check that every weight is restored.

    `model` is a module, or a function that returns the current one. `parallelism` is a mapping
    or an object with any of `tp_rank`, `tp_size` and the same for `dp` and `pp`.

        checker = WeightChecker(model)
        checker.snapshot()
        checker.reset_tensors()
        model.load_state_dict(weights)
        checker.compare()
    """

    def __init__(
        self, model: nn.Module | Callable[[], nn.Module], parallelism: object = None
    ) -> None:
        self._model = model
        self._parallelism = parallelism
        self._snapshot: ModelState | None = None

    def handle(self, action: str, allow_quant_error: bool = False) -> dict[str, Any] | None:
        """Run an action by name. Only `checksum` returns something."""
        actions: dict[str, Callable[[], dict[str, Any] | None]] = {
            "snapshot": self.snapshot,
            "reset_tensors": self.reset_tensors,
            "compare": partial(self.compare, allow_quant_error),
            "checksum": self.checksum,
        }
        if action not in actions:
            raise HotsliceError(f"Unsupported action {action!r}. Use one of {', '.join(actions)}.")
        return actions[action]()

    def snapshot(self) -> None:
        """Copy the parameters and buffers to host memory, replacing any earlier snapshot."""
        state = self._read_state().require_values()
        self._snapshot = None  # so that there are never two copies
        self._snapshot = state.copy_to_host()

    def reset_tensors(self) -> None:
        """Overwrite the parameters and buffers with noise, in place."""
        state = self._read_state()
        if self._snapshot:
            state = state.exclude_names(self._snapshot.skipped_names)
        writer = NoiseWriter()
        # Tensors that were made in inference mode can be written only there.
        with torch.inference_mode():
            for tensor in state.require_values().get_distinct_tensors():
                writer.overwrite_tensor(tensor)

    def compare(self, allow_quant_error: bool = False) -> None:
        """Raise a `WeightMismatch` that lists every weight that differs from the snapshot.

        With `allow_quant_error`, a value may differ by the sum of the two sides' quantization
        steps at that value. A side that is not quantized has no step.
        """
        if self._snapshot is None:
            raise HotsliceError("There is no snapshot to compare with. Call snapshot() first.")
        if differences := list(
            find_differences(self._snapshot, self._read_state(), allow_quant_error)
        ):
            heading = (
                f"The model differs from its snapshot in "
                f"{format_count(len(differences), 'weight')}. "
                "Check that the update writes each of these:"
            )
            raise WeightMismatch("\n  ".join([heading, *map(str, differences)]), differences)

    def checksum(self) -> dict[str, Any]:
        """`checksums` by name, `per_gpu_checksum` over them, and `parallelism_info`."""
        weights = find_weights(self._read_state().require_values())
        # Other threads would not wait for the caller's stream to finish writing the weights.
        for device in {t.device for w in weights.values() for t in w.tensors.values()}:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_HASHING_THREADS)) as pool:
            futures = {
                name: pool.submit(compute_digest, weight)
                for name, weight in weights.items()
                if sum(tensor.nbytes for tensor in weight.tensors.values()) >= MIN_THREADED_SIZE
            }
            checksums = {
                name: futures[name].result() if name in futures else compute_digest(weight)
                for name, weight in weights.items()
            }
        return {
            "checksums": checksums,
            "per_gpu_checksum": compute_root_digest(checksums),
            "parallelism_info": _get_parallelism_info(self._parallelism),
        }

    def _read_state(self) -> ModelState:
        model: object = self._model
        if callable(model) and not isinstance(model, nn.Module):
            model = model()
        if not isinstance(model, nn.Module):
            raise HotsliceError(
                f"The model is a {type(model).__name__}. Give WeightChecker a torch.nn.Module, "
                "or a function that returns one."
            )
        return read_state(model)


def _get_parallelism_info(parallelism: object) -> dict[str, int]:
    def get_setting(name: str, default: int) -> int:
        if isinstance(parallelism, Mapping):
            value = parallelism.get(name)
        else:
            value = getattr(parallelism, name, None)
        return default if value is None else int(value)

    info = {}
    for kind in ("tp", "dp", "pp"):
        info[f"{kind}_rank"] = get_setting(f"{kind}_rank", 0)
        info[f"{kind}_size"] = get_setting(f"{kind}_size", 1)
    is_distributed = distributed.is_available() and distributed.is_initialized()
    info["rank"] = distributed.get_rank() if is_distributed else 0
    info["size"] = distributed.get_world_size() if is_distributed else 1
    return info
