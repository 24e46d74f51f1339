"""Audit a warm-up checkpoint and then another against themselves, and print the second's cost.

It is a program, because the allocator's state in a long test process would change the peak.
"""

import json
import sys
from pathlib import Path

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.formats import pages
from hotslice.storage.location import parse_location
from hotslice.storage.store import Store
from hotslice.verify import sampled_weight
from hotslice.verify.audit.plan import plan_audit
from hotslice.verify.audit.runner import PartAuditor
from hotslice.verify.backends.cpu import measure_matrix
from hotslice.verify.verifier import WeightVerifier


def read_memory(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def audit_directory(directory):
    metadata = CheckpointMetadata(*read_index_and_headers(parse_location(directory)))
    store = Store(Path(directory, "store"))
    readers = [WeightReader(metadata.location, metadata.files, store) for _ in range(2)]
    (part,) = plan_audit(metadata, metadata, coverage=1, seed=0, whole_count=0).parts.values()
    (result,) = PartAuditor(part, WeightVerifier(measure_matrix, 0.98), *readers).run(2)
    return result


if __name__ == "__main__":
    audit_directory(sys.argv[1])  # Loads numba.
    sampled_weight.CHUNK_VALUE_COUNT, sampled_weight.SECTION_ROW_COUNT = 1 << 21, 1 << 15
    pages.BAND_SIZE = 1 << 20
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    baseline = read_memory("VmRSS")
    result = audit_directory(sys.argv[2])
    print(json.dumps([result.status, result.weights_compared, read_memory("VmHWM") - baseline]))
