"""Fixed-point products against float64."""

import gc
import random
import weakref

import pytest
import torch

from hotslice.modeling.int16_matrix import Int16Matrix
from hotslice.modeling.openmp import find_parallel_region, run_in_parallel
from hotslice.modeling.projections import MIN_INT16_ROWS, Projection

pytestmark = pytest.mark.skipif(not find_parallel_region(), reason="torch has no OpenMP runtime")


@pytest.fixture(autouse=True)
def use_three_threads():
    thread_count = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


def measure_error(inputs, weight):
    """The largest relative error of an output row."""
    expected = inputs.double() @ weight.double().T
    errors = Int16Matrix(weight).multiply_rows(inputs) - expected
    return (errors.norm(dim=1) / expected.norm(dim=1)).max()


def test_any_shape_matches_float64():
    generator = random.Random(0)
    for _ in range(20):
        row_count, width = generator.randint(1, 220), generator.randint(1, 70)
        weight = torch.randn(generator.randint(12, 100), width)
        assert measure_error(torch.randn(width, row_count).T, weight) < 5e-4


def test_outliers_cost_no_precision():
    inputs, weight = torch.randn(30, 1024), torch.randn(256, 1024)
    inputs[:, 7] *= 1e4
    weight[:, 7] /= 1e4
    weight[:, 8] = 0
    assert measure_error(inputs * torch.logspace(-8, 8, 30)[:, None], weight) < 6e-4


@pytest.mark.parametrize("activation", [1, 10, 30, 100, 1e4])
def test_one_large_output_costs_the_others_no_more_than_bfloat16(activation):
    inputs, weight = torch.randn(100, 1024), 0.02 * torch.randn(512, 1024)
    inputs[::2, 3], weight[:, 3], weight[7, 3] = activation, 0, 2
    expected = inputs.double() @ weight.double().T

    def measure_median_error(outputs):
        return (outputs / expected - 1)[::2].abs().median()

    limit = measure_median_error(inputs.bfloat16().float() @ weight.bfloat16().float().T)
    assert measure_median_error(Int16Matrix(weight).multiply_rows(inputs)) < limit


@pytest.mark.parametrize("weight", [torch.ones(3, 16384), -torch.eye(5), torch.eye(5)])
def test_parallel_rows_do_not_overflow(weight):
    assert measure_error(weight * 3e5, weight) < 1e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_propagate(value):
    inputs, weight = torch.randn(3, 8), torch.randn(4, 8)
    inputs[0], inputs[1, 2] = 0, value
    outputs = Int16Matrix(weight).multiply_rows(inputs)
    assert not outputs[0].any()
    assert outputs.isfinite().sum(1).tolist() == [4, 0, 4]
    weight[3, 5] = value
    assert not Int16Matrix(weight).multiply_rows(inputs)[2, 3].isfinite()


def test_inputs_of_another_width_are_refused():
    with pytest.raises(ValueError, match="7 columns, and the weight has 8"):
        Int16Matrix(torch.ones(4, 8)).multiply_rows(torch.ones(3, 7))


def test_projection_keeps_its_bias_and_batch_axes():
    inputs, weight, bias = torch.randn(2, MIN_INT16_ROWS, 9), torch.randn(5, 9), torch.randn(5)
    outputs = Projection(weight, bias, allows_int16=True).apply(inputs)
    torch.testing.assert_close(outputs, inputs @ weight.T + bias, rtol=0, atol=2e-3)


def test_kernel_arguments_are_freed_without_a_collection():
    def run_kernel():
        tensor = torch.ones(4)
        run_in_parallel(lambda start, stop: tensor[start:stop].zero_(), 4)
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert run_kernel()() is None
    finally:
        gc.enable()


def test_error_on_any_thread_is_raised():
    def fail_at_end(_, stop):
        if stop == 100:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_parallel(fail_at_end, 100)
