import pytest

import flash_ext
from flash_ext._unserved import handing_back
from flash_ext.integrations import attention


@pytest.fixture(autouse=True)
def _registered_and_not_yet_warned():
    flash_ext.register()
    handing_back._warned.clear()


@pytest.fixture
def cuda_limits(monkeypatch):
    """Gives CPU tensors the limits of the CUDA kernels, so that handing back is tested without a GPU."""
    monkeypatch.setattr(attention, "_needs_kernel", lambda q: True)
