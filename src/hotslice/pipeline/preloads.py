"""What each fork server loads before its jobs need it. It starts waiting jobs at every `yield`."""

from collections.abc import Iterator
from importlib import import_module

# These scripts have a server of their own, so that no other job waits for the kernel to load.
KERNEL_SCRIPTS = (
    *("sample", "verify", "export_part", "write_exported"),
    *("audit_part", "audit_pruned", "audit_exported"),
)
TARGETS_WITHOUT_KERNEL_SCRIPTS = frozenset({"plan", "regions", "scores"})


def preload_common() -> Iterator[None]:
    """In the order in which a fetch needs them."""
    yield from _preload_job()
    for stage in ("selection", "manifest", "plan", "restoring", "experts", "report"):
        import_module(f"hotslice.pipeline.stages.{stage}")
        yield
    yield from import_module("hotslice.pipeline.stages.report_files").preload_report()


def preload_kernel() -> Iterator[None]:
    yield from _preload_job()
    import numpy as np

    from hotslice.formats.kernel import decode_matrix
    from hotslice.formats.packed import wrap_float_matrix

    for name in ("pipeline.stages.verification", "verify.verifier", "verify.backends.selection"):
        import_module(f"hotslice.{name}")
    # numba loads the kernel, or compiles it, on the first call.
    decode_matrix(wrap_float_matrix(np.zeros((1, 1), np.float32)))


def _preload_job() -> Iterator[None]:
    import_module("hotslice.pipeline.script")
    import_module("hotslice.storage.hub_cache")
    _ = import_module("huggingface_hub").get_token  # Its modules load on first access.
    yield


PRELOADS = {"common": preload_common, "kernel": preload_kernel}
