from types import SimpleNamespace

import pytest
import torch

from hotslice.verify.backends import selection, startup
from testbed.gpu import IS_INTERPRETED, TRITON_DEVICE
from testbed.gpu_compat import prepare_interpreter

prepare_interpreter()


@pytest.fixture
def gpu(monkeypatch):
    """The real GPU, or Triton's interpreter in its place."""
    if IS_INTERPRETED:
        driver = SimpleNamespace(cuInit=lambda flags: 0)
        monkeypatch.setattr(selection, "load_cuda_driver", lambda: driver)
        monkeypatch.setattr(startup, "choose_gpu", lambda job_index: TRITON_DEVICE)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 34, 1 << 34))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "interpreter")
    return TRITON_DEVICE
