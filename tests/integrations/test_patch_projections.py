"""patch on linear layers that share an input: those of q, k and v, and a gate's two."""

import ast
import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext.integrations.layers.projection_joining import join_projections
from flash_ext.integrations.layers.shared_input import project_together

from .harness import CountProducts, assert_matches, place
from .models import VOCAB, build


@contextlib.contextmanager
def called_linears():
    """The layers that are called, seen without a hook, which would make patch call them all."""
    called, call = [], nn.Linear.__call__

    def note(linear, *args):
        called.append(linear)
        return call(linear, *args)

    with mock.patch.object(nn.Linear, "__call__", note):
        yield called


def names_of(model, called):
    return {path.rpartition(".")[2] for path, module in model.named_modules() if module in called}


def patched_pair(name, device, **changes):
    stock = place(build(name, num_hidden_layers=1, **changes), device)
    model = copy.deepcopy(stock)
    flash_ext.patch(model)
    return model, stock, {"input_ids": torch.randint(VOCAB, (2, 5), device=device)}


@pytest.mark.parametrize("frozen", [(), ("k_proj", "up_proj"), ("q_proj", "k_proj", "v_proj")], ids=str)
@pytest.mark.parametrize(("name", "bias"), [("qwen3", False), ("llama", True)])
def test_training_sums_the_inputs_gradient_in_its_products(device, name, bias, frozen):
    model, stock, inputs = patched_pair(name, device, attention_bias=bias, mlp_bias=bias)
    for path, parameter in (*model.named_parameters(), *stock.named_parameters()):
        parameter.requires_grad_(not any(each in path for each in frozen))
    with called_linears() as called:
        assert_matches(model, stock, inputs).assert_served()
    assert names_of(model, called) == {"o_proj", "lm_head"}


@pytest.mark.parametrize("path", ["self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_hook_on_one_projection_still_acts(path):
    model, stock, inputs = patched_pair("qwen3", "cpu")
    for each in (model, stock):
        each.model.layers[0].get_submodule(path).register_forward_hook(lambda _, args, out: -out)
    assert_matches(model, stock, inputs).assert_served()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_lose_a_hook_before_it_repeats(reentrant):
    *models, _ = patched_pair("qwen3", "cpu")
    x = torch.randn(2, 5, 64)
    leaves = [x.clone().requires_grad_() for _ in models]
    for model, leaf in zip(models, leaves, strict=True):
        mlp = model.model.layers[0].mlp
        with mlp.up_proj.register_forward_hook(lambda *_: None):
            out = checkpoint(mlp, leaf, use_reentrant=reentrant)
        out.sum().backward()
    torch.testing.assert_close(leaves[0].grad, leaves[1].grad)


def test_second_and_batched_derivatives_and_backward_under_autocast(device):
    stock = build("llama", num_hidden_layers=1, mlp_bias=True).model.layers[0].mlp.to(device)
    patched = copy.deepcopy(stock)
    flash_ext.patch(patched)
    x, douts = torch.randn(3, 64, device=device, requires_grad=True), torch.randn(2, 3, 64, device=device)

    def derivatives(mlp, autocast):
        out, leaves = mlp(x), (x, *mlp.parameters())
        batched = torch.autograd.grad(out, leaves, douts, retain_graph=True, is_grads_batched=True)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            late = torch.autograd.grad(out, leaves, douts[0], retain_graph=True)
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return *batched, *late, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    for ours, theirs in zip(derivatives(patched, True), derivatives(stock, False), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_compiled_autograd_traces_an_eager_forward():
    *models, _ = patched_pair("llama", "cpu")
    mlps, x = [model.model.layers[0].mlp for model in models], torch.randn(5, 64, requires_grad=True)
    loss = mlps[0](x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    expected = torch.autograd.grad(mlps[1](x).sum(), (x, *mlps[1].parameters()))
    torch.testing.assert_close([each.grad for each in (x, *mlps[0].parameters())], list(expected))


def test_results_may_go_unused_or_change_in_place():
    linears, x = [nn.Linear(8, 4) for _ in range(3)], torch.randn(2, 3, 8, requires_grad=True)
    leaves = x, *(each for linear in linears for each in linear.parameters())
    gradients = [
        torch.autograd.grad((k.clamp_(min=0) * v).sum(), leaves, allow_unused=True)
        for _, k, v in (project_together(x, *linears), [each(x) for each in linears])
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("count", [1, 2], ids=["the input", "and one weight"])
def test_gradients_that_are_not_asked_for_cost_no_product(count):
    *models, _ = patched_pair("llama", "cpu")
    x, outcomes = torch.randn(5, 64, requires_grad=True), []
    for mlp in (model.model.layers[0].mlp for model in models):
        out = mlp(x).sum()
        with CountProducts() as products:
            outcomes.append(torch.autograd.grad(out, (x, mlp.up_proj.weight)[:count]))
        assert products.count == 2 + count
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(
    ("old", "new", "edited"),
    [
        ("a.k_proj(x)", "a.k_norm(a.k_proj(x).view(*shape, -1))", True),
        ("a.k_proj(x)", "a.k_proj(y)", False),
        ("q =", "x =", False),
        ("a.q_proj(x)", "a.q_proj(x) + x.neg_()", False),
        ("a.v_proj(x)", "a.v_proj(x) if a.has_v else k", False),
        ("a.k_proj(x)", "a.k_proj(x); a.step()", False),
    ],
)
def test_which_code_is_edited(old, new, edited):
    source = "def f(a, x): q = a.q_proj(x); k = a.k_proj(x); v = a.v_proj(x); return q, k, v"
    definition = ast.parse(source.replace(old, new)).body[0]
    assert join_projections(definition) == edited == ("project_together" in ast.unparse(definition))
