"""Every operation under PyTorch's machinery: autograd, compilation, export and CUDA graphs."""

import pickle
from functools import partial

import pytest
import torch
from support.accuracy import assert_identical, relative_error
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext._ops.library import ops

from . import formulas
from .harness import BF16, FP32, OPERANDS, as_tuple, assert_same_results, each_operation, make_inputs, run

SHAPE = (2, 5, 3, 32)


class Block(torch.nn.Module):
    """All the operations in a chain, with nothing between them that a compiler could round differently."""

    def __init__(self, device):
        super().__init__()
        self.norm = flash_ext.nn.RMSNorm(SHAPE[-1], device=device, dtype=BF16)

    def forward(self, x, residual, weight, scale, shift, up, other_up):
        x, total = flash_ext.add_rms_norm(self.norm(x), residual, weight, weight_offset=1.0)
        x = flash_ext.ada_norm(x, scale, shift, kind="layer")
        table = scale.detach()
        x, up = flash_ext.qk_norm_rope(
            flash_ext.layer_norm(x), up, None, None, table, table, full_tables=True
        )
        x = flash_ext.rope(x.transpose(1, 2), table, table, full_tables=True).transpose(1, 2)
        return flash_ext.geglu(flash_ext.swiglu(x, up), other_up, approximate="tanh"), total


def block_inputs(device, shape=SHAPE):
    x, residual, weight = make_inputs("add_rms_norm", shape, BF16, device)
    modulation = make_inputs("ada_norm", shape, BF16, device)[1:]
    return [x, residual.float(), weight, *modulation, *make_inputs("swiglu", shape, BF16, device)]


def assert_like_block(function, block, inputs):
    expected = run(block, inputs)
    assert_same_results(run(function, inputs, expected[2]), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_length(device, backend):
    torch.compiler.reset()
    block = Block(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    assert_like_block(compiled, block, block_inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_block(compiled, block, block_inputs(device, (4, 9, 6, 32)))


def test_an_exported_graph_can_be_trained(device):
    block, inputs = Block(device), block_inputs(device)
    assert_like_block(torch.export.export(block, tuple(inputs)).module(), block, inputs)


def test_checkpointing(device):
    block = Block(device)
    assert_like_block(
        lambda *inputs: checkpoint(block, *inputs, use_reentrant=False), block, block_inputs(device)
    )


def test_autocast_changes_nothing(device):
    block = Block(device)
    assert_like_block(torch.autocast(device, torch.float16)(block.forward), block, block_inputs(device))


OP_ARGUMENTS = {
    "rms_norm": lambda x, row: (x, row, 1e-6, 1.0, True, FP32),
    "add_rms_norm": lambda x, row: (x, x.detach().float().requires_grad_(), row, 1e-6, 0.0, False, None),
    "layer_norm": lambda x, row: (x, row, row.detach().float().requires_grad_(), 1e-5, FP32),
    "qk_norm_rope": lambda x, row: (
        *(
            x,
            x.detach()[:1].requires_grad_(),
            row,
            None,
            row.detach()[:4].requires_grad_(),
            row.detach()[4:8],
        ),
        *(1e-6, 0.0, True, True, False, 2),
    ),
    "ada_norm": lambda x, row: (x, row, row.detach().float().requires_grad_(), 1e-6, True),
    "rope": lambda x, row: (x, row, row.detach().clone(), True, True, False),
    "glu": lambda x, row: (x, x.detach().clone(), 1),
}


@pytest.mark.parametrize("op", OP_ARGUMENTS)
def test_opcheck(device, op):
    x, row = make_inputs("rms_norm", (3, 2, 16), BF16, device)
    arguments = OP_ARGUMENTS[op](x.transpose(0, 1).requires_grad_(), row.requires_grad_())
    torch.library.opcheck(getattr(ops, op).default, arguments)


@each_operation
def test_same_result_without_gradients(device, name):
    function, inputs = getattr(flash_ext, name), make_inputs(name, SHAPE, BF16, device)
    expected, _, _ = run(function, inputs)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            outputs = as_tuple(function(*(tensor.requires_grad_() for tensor in map(torch.clone, inputs))))
        assert not outputs[0].requires_grad
        assert_identical("out", outputs[0], expected[0])


@each_operation
def test_backward_keeps_only_inputs_and_outputs(device, name):
    inputs = [tensor.requires_grad_() for tensor in make_inputs(name, SHAPE, BF16, device)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda _: None
    ):
        outputs = as_tuple(getattr(flash_ext, name)(*inputs))
    assert saved
    assert set(saved) <= {tensor.data_ptr() for tensor in (*inputs, *outputs[1:])}


def gradients_of(function, dtype=None):
    """As a function of the inputs, on which the incoming gradients depend too."""

    def gradients(*inputs):
        outputs = as_tuple(function(*(x.to(dtype or x.dtype) for x in inputs)))
        return torch.autograd.grad(sum(out.sin().sum() for out in outputs), inputs, create_graph=True)

    return gradients


@pytest.mark.parametrize("shape", [SHAPE, (2, 90, 3, 512)], ids=["small", "in chunks"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in OPERANDS),
        ("rms_norm", {"weight_offset": 1.0, "round_before_weight": True}),
        ("ada_norm", {"kind": "layer"}),
        ("geglu", {"approximate": "tanh"}),
    ],
    ids=str,
)
def test_double_backward(device, name, options, shape):
    inputs = make_inputs(name, shape, FP32, device)
    _, actual, incoming = run(gradients_of(partial(getattr(flash_ext, name), **options)), inputs)
    _, exact, _ = run(
        gradients_of(partial(getattr(formulas, name), **options), torch.float64), inputs, incoming
    )
    for x, expected in zip(actual, exact, strict=True):
        assert relative_error(x, expected) < 1e-5


def test_double_backward_with_a_wider_residual(device):
    x, residual, weight = make_inputs("add_rms_norm", SHAPE, FP32, device)
    inputs = [x.half(), residual, weight]
    _, actual, incoming = run(gradients_of(flash_ext.add_rms_norm), inputs)
    _, exact, _ = run(gradients_of(formulas.add_rms_norm, torch.float64), inputs, incoming)
    for x, expected in zip(actual, exact, strict=True):
        assert relative_error(x, expected.double()) < 4 * torch.finfo(torch.float16).eps


def test_graph_replay_sees_new_inputs(cuda):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        block, inputs = Block(cuda), block_inputs(cuda, (2, 300, 3, 32))
        incoming = run(block, inputs)[2]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            captured = run(block, inputs, incoming)
        for _ in range(2):
            for tensor in inputs:
                tensor.normal_()
            graph.replay()
            assert_same_results(captured, run(block, inputs, incoming))


def test_kernels_that_start_early_wait_for_their_input(cuda):
    """Queued behind a delay, each kernel is launched while the one that writes its input still runs."""
    x, weight = make_inputs("rms_norm", (600, 2048), BF16, cuda)

    def chain(after_each):
        value = x
        for _ in range(20):
            value = flash_ext.rms_norm(value, weight)
            after_each()
            value = flash_ext.swiglu(value, x)
            after_each()
        return value

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert_identical("out", chain(lambda: None), expected)


@pytest.mark.parametrize(
    "path", ["glu.swiglu", "norm.rms_norm", "rope.rope", "nn.RMSNorm", "int4.Int4Tensor"]
)
def test_the_names_in_saved_models_load(path):
    module, name = path.split(".")
    loaded = pickle.loads(f"cflash_ext.{module}\n{name}\n.".encode())
    assert loaded is getattr(flash_ext.nn if module == "nn" else flash_ext, name)
