"""A patched model is copied, saved, sharded and freed as a stock one is."""

import copy
import gc
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import flash_ext

from .harness import watch
from .models import build
from .patched_pairs import assert_same, ids, mlp_of, pair, small_model, step
from .processes import run_ranks
from .test_patch import ROW_OPS, Scaler


def test_torch_save_into_a_new_process(tmp_path):
    model = build("phi3")  # With the kernels package, a stock Llama cannot be pickled.
    flash_ext.patch(model)
    torch.save((model, ids(model), model(ids(model)).logits), tmp_path / "saved")
    program = (
        "import sys, torch\n"
        "model, ids, logits = torch.load(sys.argv[1], weights_only=False)\n"
        "assert torch.equal(model(ids).logits, logits)"
    )
    home = Path(flash_ext.__file__).parents[1]
    subprocess.run([sys.executable, "-c", program, tmp_path / "saved"], check=True, cwd=home)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def no_collector():
    flash_ext.patch(build("phi3"))  # The first patch imports modules, which leaves garbage.
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("keep_report", [False, True])
def test_del_frees_the_model(no_collector, duplicate, keep_report):
    model = build("phi3")
    reports = [flash_ext.patch(model)][: int(keep_report)]
    model = duplicate(model)
    step(model)
    remains = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert not [type(alive) for reference in remains if (alive := reference()) is not None]
    for report in reports:
        report.undo()


@pytest.mark.parametrize("name", ["pickle", "dill", "cloudpickle"])
def test_picklers(name):
    """datasets hashes with dill, and Ray and Dask send with cloudpickle."""
    pickler, model, x = pytest.importorskip(name), small_model()[1], torch.randn(5, 16)
    flash_ext.patch(model)
    copied = pickler.loads(pickler.dumps(model))
    expected = model(x)
    nn.init.zeros_(model.c.weight)
    with watch() as calls:
        assert torch.equal(copied(x), expected)
    assert calls.counts["glu"] == 1


def test_a_shallow_copy_is_a_layer_of_its_own(no_collector):
    original, x = Scaler(), torch.randn(5, 16)
    flash_ext.patch(original)
    layer = copy.copy(original)
    layer.eps = 0.5
    del original
    with watch() as calls:
        assert_same(layer(x), Scaler.forward(layer, x))
    assert calls.counts["rms_norm"] == 1


def test_replicas_use_their_own_weights(device, monkeypatch):
    """As in nn.DataParallel, whose broadcast to a second GPU is here a scaled copy."""
    replicating = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicating, "_get_device_index", lambda device, optional: device)
    monkeypatch.setattr(
        replicating,
        "_broadcast_coalesced_reshape",
        lambda tensors, *_, **__: [tensors, [1.1 * x for x in tensors]],
    )

    def results(model):
        logits = nn.parallel.replicate(model, [0, 1])[1](ids(model)).logits
        return logits, torch.autograd.grad(logits.sin().mean(), list(model.parameters()))

    model, stock = pair(device)
    with watch() as calls:
        assert_same(results(model), results(stock))
    assert calls.row_ops() == ROW_OPS["llama"]


def test_data_parallel(cuda):
    model, stock = small_model().to(cuda), small_model().to(cuda)
    flash_ext.patch(model)
    x = torch.randn(6, 16, device=cuda)
    assert_same(nn.DataParallel(model, [0, 0])(x), stock(x))


def train_sharded(patch_first):
    model, stock = build("llama"), build("llama")
    if patch_first:
        flash_ext.patch(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in (mlp_of(model).down_proj, *model.model.layers, model):
        fully_shard(module, mesh=mesh)
    if not patch_first:
        assert not flash_ext.patch(model).left
    for _ in range(2):
        with watch() as calls:
            logits, gradients = step(model)
        assert calls.row_ops() == ROW_OPS["llama"] and not calls.handed_back
        assert_same((logits, {name: each.full_tensor() for name, each in gradients.items()}), step(stock))


@pytest.mark.parametrize("patch_first", [False, True])
def test_fsdp(patch_first, tmp_path):
    run_ranks(2, tmp_path, train_sharded, patch_first)


def test_undo_leaves_no_trace():
    model = small_model()
    before = [dict(vars(module)) for module in model.modules()]
    flash_ext.patch(model).undo()
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("name", ["forward", "init_continuous_batching", "set_attn_implementation"])
def test_a_method_that_outlives_its_model_says_so(name):
    model = build("llama")
    report = flash_ext.patch(model)
    method = getattr(model.model.norm if name == "forward" else model, name)
    del model
    gc.collect()
    with pytest.raises(ReferenceError, match=f"this {name} has outlived its patched module"):
        method()
    report.undo()
