"""What formats/kernel_compiler.py assumes of numba's internals."""

import subprocess
import sys

import numba
import numpy as np
import pytest

from hotslice.formats.kernel_compiler import compile_exact

SCIPY_PROGRAM = """
import sys
import numpy as np
from hotslice.formats.kernel import decode_matrix
from hotslice.formats.packed import wrap_float_matrix

decode_matrix(wrap_float_matrix(np.ones((1, 1))))
assert "scipy.linalg" not in sys.modules

import numba
import scipy.linalg.cython_blas

assert scipy.linalg.det(2 * np.eye(2)) == 4
assert numba.njit(lambda x: np.dot(x, x))(np.ones(3)) == 3
"""


def test_the_kernel_loads_no_blas_and_leaves_scipy_usable():
    pytest.importorskip("scipy")
    subprocess.run([sys.executable, "-c", SCIPY_PROGRAM], check=True)


def allocate_array():
    return np.empty(1)


def test_exact_functions_are_compiled_without_the_reference_counting_runtime():
    assert numba.njit(allocate_array)().shape == (1,)
    with pytest.raises(numba.TypingError, match="returning of array"):
        compile_exact(allocate_array)()
