"""numba's decorators for the CPU kernel, and every use of numba's internals.

tests/gpu/test_numba_contract.py checks each assumption that is made here.
"""

import sys
from functools import partial
from importlib import import_module
from typing import Any

_BLAS_MODULE = "scipy.linalg.cython_blas"


def _import_numba() -> Any:
    """Skip numba's probe for SciPy's BLAS, which is a sixth of its start-up time.

    The probe only selects the implementation of `np.convolve` and `np.correlate`. It runs once,
    on this import, and SciPy can be imported again afterwards.
    """
    if _BLAS_MODULE not in sys.modules:
        sys.modules[_BLAS_MODULE] = None  # type: ignore[assignment]
        try:
            import_module("numba.np.arraymath")
        finally:
            del sys.modules[_BLAS_MODULE]
    return import_module("numba")


compile_kernel: Any = partial(_import_numba().njit, cache=True, nogil=True, error_model="numpy")
# For functions that allocate nothing. Counting references to their arrays would cost 10%.
compile_exact = compile_kernel(_nrt=False)
# Sums may be reordered, but NaN must propagate, because the kernel has to find it.
compile_reduction = compile_kernel(_nrt=False, fastmath={"reassoc", "contract"})
