"""`experts/`: a checkpoint of the selected experts alone, with a file for each."""

from collections.abc import Iterable
from pathlib import Path

from hotslice.checkpoint.model_config import (
    CONFIG_FILE,
    QUANT_CONFIG_FILE,
    ModelConfig,
    serialize_config,
)
from hotslice.checkpoint.shards import encode_index
from hotslice.files import read_json, remove_temporary_files
from hotslice.pipeline.fetching import Links, set_aside_replacements
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.results import JobId, Results
from hotslice.pipeline.stages.report_files import remove_verification
from hotslice.storage.store import Store
from hotslice.verify.result import PartVerification


def list_expert_links(results: Results, part: Part) -> Links:
    return {results.get_expert_file(e.layer, e.id): part.get_entry(e) for e in part.experts}


def invalidate_reports(job: Job) -> None:
    """Delete the verification, the checksums and the index before `experts/` is modified."""
    results = job.results
    remove_verification(job)
    job.remove([results.sha256sums, results.checksums, results.experts_index])


def release_part(job: Job, name: str) -> bool:
    """Delete a part's fetched bytes, unless its verification failed. It can be repeated."""
    paths = job.results.get_part(name)
    if any(r.status == "fail" for r in read_json(paths.verified, PartVerification).findings):
        return False
    invalidate_reports(job)
    for link, entry in list_expert_links(job.results, read_json(paths.source_plan, Part)).items():
        release_link(job.run.store, link, entry.key)
    # The record also names links that an interrupted release has deleted without their entries.
    recorded = (job.results.root / n for n in job.read_record(JobId("sample", name)).outputs)
    for link in {*paths.samples.glob("*.safetensors"), *recorded}:
        if link.suffix == ".safetensors":
            release_link(job.run.store, link, link.stem)
    return True


def release_link(store: Store, link: Path, key: str) -> None:
    """Delete a link, and its entry unless other results link to that too."""
    link.unlink(missing_ok=True)
    store.remove_if_unused(key)


def publish_experts(job: Job, parts: Iterable[Part], model_config: ModelConfig) -> None:
    """Delete what is no longer selected, and write the files that make a checkpoint."""
    results = job.results
    experts = {results.get_expert_file(e.layer, e.id): e for part in parts for e in part.experts}
    configs = {results.experts / CONFIG_FILE: model_config.config}
    if model_config.hf_quant_config:
        configs[results.experts / QUANT_CONFIG_FILE] = model_config.hf_quant_config

    invalidate_reports(job)
    written = job.registry.list_files(results.experts)
    obsolete = [path for path in written if path not in experts and path not in configs]
    set_aside_replacements(job, (path for path in obsolete if path.suffix == ".safetensors"))
    job.remove(obsolete)
    remove_temporary_files(results.experts)
    for path, config in configs.items():
        job.write(path, serialize_config(config))
    weight_map = {name: path.name for path, expert in experts.items() for name in expert.tensors}
    total_size = sum(expert.size for expert in experts.values())
    job.write(results.experts_index, encode_index(weight_map, total_size))
