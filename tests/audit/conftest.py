import pytest

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.storage.location import parse_location
from hotslice.storage.store import Store
from hotslice.verify.audit.plan import plan_audit
from hotslice.verify.audit.runner import PartAuditor
from hotslice.verify.backends.cpu import measure_matrix
from hotslice.verify.kept_experts import match_experts
from hotslice.verify.verifier import WeightVerifier


@pytest.fixture
def open_checkpoint(tmp_path):
    """Gives a location's metadata and a reader."""
    readers = []

    def open_location(location):
        metadata = CheckpointMetadata(*read_index_and_headers(parse_location(str(location))))
        readers.append(WeightReader(metadata.location, metadata.files, Store(tmp_path / "store")))
        return metadata, readers[-1]

    yield open_location
    for reader in readers:
        reader.close()


@pytest.fixture
def audit(open_checkpoint):
    """Audits a location through the library. Gives each result by name."""

    def run_audit(source, reference=None, coverage=1, **options):
        source, source_reader = open_checkpoint(source)
        reference, reference_reader = open_checkpoint(reference) if reference else (None, None)
        if reference and "expert_mapping" not in options:
            options["expert_mapping"] = match_experts(
                source, source_reader, reference, reference_reader
            )
        options = {"seed": 0, "whole_count": 0} | options
        plan = plan_audit(source, reference, coverage=coverage, **options)
        verifier = WeightVerifier(measure_matrix, 0.98)
        results = [
            result
            for part in plan.parts.values()
            for result in PartAuditor(part, verifier, source_reader, reference_reader).run(2)
        ]
        by_name = {result.name: result for result in results}
        assert len(by_name) == len(results) == plan.overview.weight_count
        return by_name

    return run_audit
