"""The valid checkpoints that transformers loads incorrectly, recognized from their headers.

`hotslice probe` finds the same faults by decoding weights. tests/modeling compares each rule
here with a real load, so a release of transformers that fixes one fails a test.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from hotslice.formats.schemes import Format
from hotslice.modeling.modules import Module


def iter_load_faults(
    settings: dict[str, Any], modules: list[Module], known_methods: Collection[str]
) -> Iterator[str]:
    """Clauses that follow "transformers". `settings` are config.json's quantization settings."""
    method = settings.get("quant_method")
    if not any(module.comparison.is_quantized for module in modules):
        return
    if not isinstance(method, str):
        yield "ignores the scales, because config.json has no quant_method"
        return
    if method not in known_methods:
        yield f"ignores the scales, because it does not know the quant_method {method!r:.60}"
        return

    experts = [module for module in modules if module.experts and not module.is_stack]
    formats_by_block = defaultdict(set)
    for module in experts:
        name = module.comparison.stored if module.comparison.is_quantized else "dense"
        formats_by_block[module.name.partition(".experts.")[0]].add(name)
    for block, names in formats_by_block.items():
        if "dense" in names and len(names) > 1:
            yield f"fuses the experts of {block:.200}, which mix {' and '.join(sorted(names))}"
            return

    if method == "compressed-tensors":
        has_fp8 = any("fp8" in module.comparison.stored for module in modules)
        faults = {_find_expert_fault(module, has_fp8) for module in experts}
        yield from sorted(filter(None, faults))
    elif method == "fp8":
        for module in modules:
            if _has_misread_blocks(module.comparison.format):
                yield f"misreads the partial FP8 blocks of {module.name:.200} when it has no GPU"
                break


def _find_expert_fault(module: Module, has_fp8: bool) -> str | None:
    """transformers decodes compressed-tensors' experts with code of its own, as it fuses them."""
    stored = module.comparison.format
    if stored is None:
        return None
    if not module.comparison.is_quantized:
        return None if has_fp8 else "cannot fuse dense experts under a compressed-tensors config"
    if stored.name == "nvfp4":
        return "drops the global scales of compressed-tensors' NVFP4 experts"
    if "weight_zero_point" in module.tensors:
        return "drops the zero points of compressed-tensors' asymmetric experts"
    if stored.scheme.element == "INT8":
        return "cannot fuse compressed-tensors' int-quantized experts"
    if stored.name in ("mxfp8", "fp8-block"):
        return f"cannot apply the scales of compressed-tensors' {stored.name} experts"
    return None


def _has_misread_blocks(stored: Format | None) -> bool:
    """transformers derives the block size by dividing the matrix by the grid of scales."""
    if stored is None or stored.name != "fp8-block":
        return False
    axes = zip(stored.shape, stored.block, strict=True)
    return any(size > block and size % block for size, block in axes)
