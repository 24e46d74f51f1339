"""Compile the GPU kernels with no GPU: `python -m testbed.gpu_compile 90 nvfp4 bf16`.

The arguments are a compute capability and keys of `LAYOUTS`. Prints each kernel's name, target and
machine code size. It needs a process of its own, in which Triton's interpreter is off.
"""

import sys
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from hotslice.verify.backends.cuda import CudaBackend
from testbed.gpu import make_matrix


def compile_kernels(capability: int, layouts: list[str], column_count: int = 2048) -> list:
    """Run the backend with each launch replaced by its compilation, and return the kernels."""
    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    kernels, run = [], triton.JITFunction.run

    def compile_only(*args, **kwargs):
        kernels.append(run(*args, **kwargs | {"warmup": True}))

    reference = make_matrix("bf16", 2, column_count)
    with mock.patch.object(triton.JITFunction, "run", compile_only), np.errstate(all="ignore"):
        for layout in layouts:
            source = make_matrix(layout, 2, column_count)
            CudaBackend(torch.device("cpu"))(source, reference, np.ones(2, bool), True)
    return kernels


if __name__ == "__main__":
    for kernel in compile_kernels(int(sys.argv[1]), sys.argv[2:]):
        print(kernel.name, f"sm_{kernel.metadata.target.arch}", len(kernel.asm["cubin"]))
