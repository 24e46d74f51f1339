"""Reading many small sets of tensors through few store entries."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future

from hotslice.checkpoint.weight import TensorInfo
from hotslice.formats.packed import RawTensor

RawTensors = dict[str, RawTensor]
TensorSet = Mapping[str, TensorInfo]

_BATCHES_IN_FLIGHT = 4
_MAX_BATCH_TENSORS = 2048


def iter_batched_tensors(
    tensor_sets: Iterable[TensorSet],
    ahead: int,
    request: Callable[[TensorSet], Future[RawTensors]],
    release: Callable[[Iterable[TensorInfo]], object] | None,
) -> Iterator[RawTensors]:
    """Call `request` once for each batch of sets, and `release` when its result has arrived."""
    pending: deque[tuple[list[TensorSet], dict[TensorInfo, str], Future[RawTensors]]] = deque()

    def pop_batch() -> Iterator[RawTensors]:
        batch, names, future = pending.popleft()
        tensors = future.result()
        if release:
            release(names)
        return ({n: tensors[names[t]] for n, t in tensor_set.items()} for tensor_set in batch)

    for batch in _iter_batches(tensor_sets, ahead // _BATCHES_IN_FLIGHT):
        unique = dict.fromkeys(tensor for tensor_set in batch for tensor in tensor_set.values())
        names = {tensor: f"{index:06}" for index, tensor in enumerate(unique)}
        pending.append((batch, names, request({name: tensor for tensor, name in names.items()})))
        if len(pending) == _BATCHES_IN_FLIGHT:
            yield from pop_batch()
    while pending:
        yield from pop_batch()


def _iter_batches(tensor_sets: Iterable[TensorSet], max_size: int) -> Iterator[list[TensorSet]]:
    batch, size, tensor_count = [], 0, 0
    for tensor_set in tensor_sets:
        batch.append(tensor_set)
        size += sum(tensor.length for tensor in tensor_set.values())
        tensor_count += max(len(tensor_set), 1)
        if size >= max_size or tensor_count >= _MAX_BATCH_TENSORS:
            yield batch
            batch, size, tensor_count = [], 0, 0
    if batch:
        yield batch
