import pytest
import torch


@pytest.fixture(autouse=True)
def _forget_compiled_code(request):
    yield
    if "compile" in request.node.name:
        torch.compiler.reset()


@pytest.fixture(params=["forward", "backward"])
def backward(request):
    """Runs a test without gradients and with them, so that `-k forward` never starts a backward kernel."""
    return request.param == "backward"


@pytest.fixture(params=[False, True], ids=["full", "causal"])
def causal(request):
    return request.param
