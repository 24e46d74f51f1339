"""The files that the verification of one part reads: its experts, and the reference's samples."""

from collections.abc import Iterable
from pathlib import Path

from hotslice.checkpoint.mapping import map_file
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.naming import format_projection_name
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import Expert
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.pipeline.parts import Part
from hotslice.pipeline.results import PartPaths, Results
from hotslice.storage.store import Store
from hotslice.verify.experts import ExpertPairs, ExpertReference, RawTensors, TensorSet
from hotslice.verify.seeding import Sampling


class PartSamples:
    """`sampling` is None without a reference. Before the download, `is_fetched` is False."""

    def __init__(
        self, results: Results, paths: PartPaths, sampling: Sampling | None, is_fetched: bool = True
    ) -> None:
        self._results, self._directory = results, paths.samples
        self.part = read_json(paths.source_plan, Part)
        reference = None
        if sampling:
            self.reference_part = part = read_json(paths.reference_plan, Part)
            is_local = part.location.kind == "folder"
            # A directory is mapped in place, so this reader never uses its store.
            reader = WeightReader(part.location, part.files, Store(paths.samples))
            reference = ExpertReference(
                part.experts_by_id,
                read_json(results.reference.model_config, ModelConfig),
                sampling,
                reader.read_tensors if is_local else self._map_sample,
                is_local,
            )
        model_config = read_json(results.source.model_config, ModelConfig)
        read_expert = self._map_expert if is_fetched else None
        self.pairs = ExpertPairs(self.part.experts, model_config, read_expert, reference)

    def list_links(self, experts: Iterable[Expert]) -> dict[Path, StoreEntry]:
        return dict(map(self._locate_sample, self.pairs.list_sample_entries(experts)))

    def _locate_sample(self, tensors: TensorSet) -> tuple[Path, StoreEntry]:
        entry = StoreEntry(self.reference_part.location, self.reference_part.files, tensors)
        return self._directory / f"{entry.key}.safetensors", entry

    def _map_sample(self, tensors: TensorSet) -> RawTensors:
        return _map_fetched(self._locate_sample(tensors)[0])

    def _map_expert(self, expert: Expert) -> RawTensors:
        return _map_fetched(self._results.get_expert_file(expert.layer, expert.id))


def estimate_sample_bytes(results: Results, part: str, sampling: Sampling) -> int:
    """Blank rows come on top; they are known only after the download."""
    samples = PartSamples(results, results.get_part(part), sampling, is_fetched=False)
    originals = samples.reference_part.experts_by_id
    total = 0
    size_by_shapes: dict[tuple, int] = {}
    for expert in samples.part.experts:
        original = originals.get((expert.layer, expert.id))
        names = (format_projection_name(expert.layer, expert.id, p) for p in expert.projections)
        shapes = (
            *((t.dtype, t.shape) for t in (original.tensors.values() if original else ())),
            *(name in sampling.whole for name in names),
        )
        if shapes not in size_by_shapes:
            size_by_shapes[shapes] = sum(e.size for e in samples.list_links([expert]).values())
        total += size_by_shapes[shapes]
    return total


def _map_fetched(path: Path) -> RawTensors:
    try:
        return map_file(path)
    except (FileNotFoundError, ValueError):
        raise HotsliceError(
            f"{path} is missing or damaged. Rerun with `--forcerun download`."
        ) from None
