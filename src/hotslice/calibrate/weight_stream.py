"""A checkpoint's weights one stage at a time: fetched ahead, decoded, and then released."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import Future

import torch

from hotslice.calibrate.journal import FetchJournal
from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.mapping import build_matrix
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import TensorInfo, Weight
from hotslice.checkpoint.weight_reader import RawTensors, WeightReader
from hotslice.errors import HotsliceError
from hotslice.formats.decoding import decode_to_tensor
from hotslice.formats.definition import to_torch_tensor
from hotslice.formats.schemes import AUXILIARY_ROLES, MalformedWeightError, UnknownFormatError
from hotslice.modeling.expert_forward import ExpertMlp
from hotslice.modeling.layer_loading import Stage
from hotslice.modeling.layer_model import LayerModel
from hotslice.modeling.projections import Projection
from hotslice.storage.store import Store

# An expert's id, or None for all of a stage's other weights. Each group is one store entry.
GroupId = int | None


class WeightStream:
    def __init__(
        self, model: LayerModel, reader: WeightReader, store: Store, journal: FetchJournal
    ) -> None:
        self._model, self._layout = model, model.layout
        self._reader, self._store, self._journal = reader, store, journal
        self._quantization = model.layout.model_config.parse_quantization_config()
        self._futures: dict[Stage, dict[GroupId, Future[RawTensors]]] = {}
        # A stack beside the projections, such as a norm for each expert, is loaded whole.
        stacks = [name for layer in self._layout.layers.values() for name in layer.stacks]
        self._dense_weights: dict[Stage, list[Weight]] = defaultdict(list)
        for weight in [*group_weights(self._layout, routed=False), *map(self._wrap_tensor, stacks)]:
            for stage in set().union(*map(model.find_stages, _list_dense_names(weight))):
                self._dense_weights[stage].append(weight)

    def prefetch_stage(self, stage: Stage) -> None:
        if stage in self._futures:
            return
        entries = {group: self._get_entry(t) for group, t in self._list_groups(stage).items()}
        stored = {group: self._reader.count_stored_bytes(e) for group, e in entries.items()}
        missing = {group: e for group, e in entries.items() if stored[group] < e.size}
        for group, entry in missing.items():
            dense_tensors = list(entry.tensors.values()) if group is None else []
            self._journal.dense_tensors[entry.key] = dense_tensors
        self._journal.save()
        futures = self._reader.request_tensor_sets([entry.tensors for entry in missing.values()])
        self._futures[stage] = dict(zip(missing, futures, strict=True))

    def release_stage(self, stage: Stage, retained: Collection[GroupId]) -> None:
        """Remove from the store what calibration fetched for `stage`, except `retained`."""
        for future in self._futures.pop(stage, {}).values():
            future.result()
        for group, tensors in self._list_groups(stage).items():
            key = self._get_entry(tensors).key
            if group not in retained and key in self._journal.dense_tensors:
                self._reader.release(tensors.values())
                self._store.remove_if_unused(key)
                del self._journal.dense_tensors[key]
        self._journal.save()

    def read_dense_tensors(self, stage: Stage) -> dict[str, torch.Tensor]:
        """Return the stage's tensors outside the routed experts, with quantized ones decoded."""
        stored = self._read_group(stage, None, self._list_dense_tensors(stage))
        tensors = {}
        for weight in self._dense_weights[stage]:
            for name in _list_dense_names(weight):
                is_decoded = name == weight.name and _is_quantized(weight)
                tensors[name] = (
                    self._decode(weight, stored) if is_decoded else to_torch_tensor(stored[name])
                )
        return tensors

    def load_expert(self, layer: int, expert_id: int) -> ExpertMlp:
        if expert_id not in self._layout.layers[layer].ids:
            raise self._model.build_error(f"layer {layer} has no expert {expert_id}")
        expert = self._layout.get_expert(layer, expert_id)
        stored = self._read_group(layer, expert_id, expert.tensors)
        projections = {}
        for name, weight in expert.projections.items():
            bias = None
            if "bias" in weight.tensor_names:
                bias = to_torch_tensor(stored[weight.tensor_names["bias"]])
                bias = bias[weight.get_row_slice(len(bias))]
                bias = bias.to(self._model.device, self._model.dtype)
            projections[name] = Projection(
                self._decode(weight, stored), bias, self._model.allows_int16
            )
        return ExpertMlp(self._model.experts[layer], expert_id, projections)

    def _decode(self, weight: Weight, stored: RawTensors) -> torch.Tensor:
        roles = weight.tensor_names.keys() - AUXILIARY_ROLES
        tensors = {role: stored[weight.tensor_names[role]] for role in roles}
        try:
            matrix = build_matrix(weight, tensors, self._quantization.get_spec(weight.module))
        except (MalformedWeightError, UnknownFormatError) as error:
            raise HotsliceError(
                f"Cannot decode {weight.name}: {error}. Calibrate another copy of the model."
            ) from None
        return decode_to_tensor(matrix, self._model.dtype, self._model.device)

    def _read_group(
        self, stage: Stage, group: GroupId, tensors: Mapping[str, TensorInfo]
    ) -> RawTensors:
        # The future is dropped, or its mapping would keep the whole layer resident.
        self.prefetch_stage(stage)
        future = self._futures[stage].pop(group, None)
        return (future or self._reader.request_tensors(tensors)).result()

    def _list_groups(self, stage: Stage) -> dict[GroupId, Mapping[str, TensorInfo]]:
        groups: dict[GroupId, Mapping[str, TensorInfo]] = {None: self._list_dense_tensors(stage)}
        if isinstance(stage, int) and stage in self._model.experts:
            groups |= {
                e: self._layout.get_expert(stage, e).tensors for e in self._layout.layers[stage].ids
            }
        return groups

    def _list_dense_tensors(self, stage: Stage) -> dict[str, TensorInfo]:
        weights = self._dense_weights[stage]
        return {w.tensor_names[role]: t for w in weights for role, t in w.tensors.items()}

    def _get_entry(self, tensors: Mapping[str, TensorInfo]) -> StoreEntry:
        return StoreEntry(self._reader.location, self._reader.files, tensors)

    def _wrap_tensor(self, name: str) -> Weight:
        return Weight(name, name, {"weight": self._layout.tensors[name]}, {"weight": name})


def _is_quantized(weight: Weight) -> bool:
    return weight.tensors.keys() - AUXILIARY_ROLES != {"weight"}


def _list_dense_names(weight: Weight) -> list[str]:
    """The names of the weight's tensors in a dequantized copy of the checkpoint."""
    names = weight.tensor_names
    if not _is_quantized(weight):
        return list(names.values())
    return [weight.name, *([names["bias"]] if "bias" in names else [])]
