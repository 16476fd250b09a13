"""The sanitizer's cases run on the CPU path, and the planner says which kernels they would reach."""

import os
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flash_ext._ops.library import NAMESPACE
from tests.host import described
from tools.sanitize import attention_cases, workload
from tools.sanitize.tensors import Maker
from tools.sanitize.tma_results import RewriteTmaResults


@pytest.fixture(autouse=True)
def _keep_the_family(monkeypatch):
    monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", "")


class SeenOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


def test_cases_run_and_call_every_op(capsys):
    with SeenOps() as seen:
        workload.run("rows", "cpu", "")
        workload.run("sm86", "cpu", "hdim192_128_fp16")
    every_op = {
        each.name for each in torch._C._jit_get_all_schemas() if each.name.startswith(f"{NAMESPACE}::")
    }
    assert every_op - set(seen.names) == {f"{NAMESPACE}::raise_wrong_index"}  # It starts no kernel.
    assert os.environ["FLASH_EXT_FORCE_ARCH"] == "86"
    assert capsys.readouterr().out.count("cases run: ") == 2


def test_rewriting_reaches_the_results_of_both_passes_and_keeps_them():
    def results():
        torch.manual_seed(0)
        return dict(attention_cases.attention_cases(Maker("cpu", torch.float16), (64, 64)))["causal"]()

    with SeenOps() as seen, RewriteTmaResults():
        rewritten = results()
    assert seen.names.count("aten::copy_") == 1 + 1 + 3  # inference, training and the gradients
    assert all(map(torch.equal, rewritten, results()))


def test_kernels_that_cannot_run_are_named_and_left_out(monkeypatch, capsys):
    monkeypatch.setattr(workload, "_why_no_kernel", lambda _, dims: None if dims.qk == 96 else "not built")
    kernels = {name.split()[0] for name, _ in workload.cases_of("sm90", "cpu")}
    assert kernels == {"hdim96_fp16", "hdim96_bf16"}
    assert capsys.readouterr().out == "skipped: not built\n" * 14


def test_nan_stops_the_workload(monkeypatch):
    monkeypatch.setattr(workload, "cases_of", lambda *_: [("bad", lambda: [torch.tensor(torch.nan)])])
    with pytest.raises(SystemExit, match="NaN"):
        workload.run("rows", "cpu", "")


def plans_of(name, dims=(128, 128)):
    """On an H100."""
    case = dict(attention_cases.attention_cases(Maker("cpu", torch.float16), dims))[name]
    with mock.patch.object(attention_cases, "attn_fwd", wraps=attention_cases.attn_fwd) as attn_fwd:
        case()
    (q, k, _), options = attn_fwd.call_args
    return described.plans(
        batch=len(q),
        lengths=(q.shape[1], k.shape[1]),
        heads=(q.shape[2], k.shape[2]),
        dims=dims,
        window=(-1, 0 if options.get("causal") else -1),
        general="softcap" in options,
        mask_axes=(False, True, True, True) if "mask" in options else None,
        deterministic=options.get("deterministic", False),
    )


@pytest.mark.parametrize("family", ["75", "80", "86", "90"])
def test_shapes_reach_the_planners_other_paths(monkeypatch, family):
    monkeypatch.setenv("FLASH_EXT_FORCE_ARCH", family)
    for name in ("causal", "mask"):
        assert len(plans_of(name)[1].launches) > 1
    assert plans_of("split keys' gradients")[1].splits > 1
    if family == "90":
        assert plans_of("more blocks than SMs")[0].order.draws_tickets
        for name in ("summed dq", "summed dq, general"):
            assert len(plans_of(name)[1].launches) == 1


def test_shapes_reach_the_launches_for_stored_scores(monkeypatch):
    monkeypatch.delenv("FLASH_EXT_FORCE_ARCH", raising=False)
    for name in ("stored scores", "stored scores, general"):
        assert all("stored_scores" in plans_of(name, (dim, dim))[1].parts for dim in (256, 512))
    assert "stored_sums" in plans_of("stored scores, in chunks of queries", (256, 256))[1].parts
