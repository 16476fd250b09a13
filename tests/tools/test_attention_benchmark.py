"""The attention benchmark from end to end, with real results on CPU and made-up times."""

import importlib.machinery
import json
import sys
import types
import warnings

import pytest
import torch

from benchmarks import timing
from benchmarks.__main__ import COMMANDS, main
from benchmarks.attention import accuracy, contenders, dense, details
from benchmarks.attention.cases import DENSE_CASES, Case, select_cases
from benchmarks.attention.contenders import CUDNN, FA2, FA3, FA4, eager
from benchmarks.attention.measure import measure_row, pass_call
from benchmarks.results import OURS, Run

SMALL = Case.parse("small", "2 x 48 x 4/2 x 16, causal")
SECONDS = {
    OURS: 1.0,
    FA3: 0.9,
    FA4: 1.3,
    CUDNN: 1.5,
    FA2: 2.0,
    "default": 1.0,
    "precise_grad": 1.03,
    "deterministic": 1.2,
}


@pytest.fixture(autouse=True)
def _made_up_times(monkeypatch):
    def seconds(timed):
        for calls in timed.values():
            for call in [calls] if callable(calls) else calls:
                call()
        return {name: SECONDS.get(name, 1.0) * 1e-3 for name in timed}

    monkeypatch.setattr(timing, "device_seconds", seconds)
    monkeypatch.setattr(timing, "host_seconds", seconds)
    monkeypatch.setattr(timing, "rotation_count", lambda _: 2)


@pytest.fixture
def install_peer(monkeypatch):
    """Starts with no FA3 or FA4, and gives a function that installs a stand-in under a module name."""

    def install(name):
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        module.flash_attn_func = lambda q, k, v, softmax_scale=None, causal=False: eager(q, k, v, causal)
        monkeypatch.setitem(sys.modules, name, module)

    for name in (contenders.FULL_FA3_MODULE, contenders.FORWARD_FA3_MODULE, contenders.FA4_MODULE):
        monkeypatch.setitem(sys.modules, name, None)
    contenders.fa3_module.cache_clear()
    yield install
    contenders.fa3_module.cache_clear()


@pytest.fixture
def run_dense(monkeypatch, tmp_path, install_peer):
    """Runs the command as if the CPU were a GPU, and reads back the tables that it saved."""

    def run(*argv):
        path = tmp_path / "run.json"
        with monkeypatch.context() as patch:
            patch.setattr(dense, "DENSE_CASES", [SMALL])
            patch.setattr(contenders, "sdpa_limited_to", lambda _: contenders.sdpa)
            status = main(["attention", *argv, "--out", str(path)], "cpu")
        return status, Run.load(path).tables

    return run


def test_shapes_read_back_as_written():
    case = Case.parse("", "2 x 7392/128 x 32/8 x 192/128")
    assert (case.q_len, case.k_len, case.heads, case.kv_heads, case.qk_dim, case.v_dim) == (
        7392,
        128,
        32,
        8,
        192,
        128,
    )
    assert case.shape == "2 x 7392/128 x 32/8 x 192/128"
    assert len({case.shape for case in DENSE_CASES}) == 28


@pytest.mark.parametrize("shape", ["2x64x4", "0x64x4x64", "1x64x6/4x64", "1x64/32x4x64,causal"])
def test_bad_shapes_are_refused(shape):
    with pytest.raises(ValueError, match=shape):
        Case.parse("", shape)


def test_flops_count_half_the_square_when_causal():
    case = Case.parse("", "2 x 10 x 3 x 192/128, causal")
    assert [case.flops(which) for which in ("forward", "backward", "both")] == [
        600 * 320,
        600 * 832,
        600 * 1152,
    ]


def test_rows_are_chosen_by_name_or_shape():
    assert [case.name for case in select_cases(["ltx", "x 72"])] == ["SigLIP", "LTX self", "LTX cross"]
    assert [case.qk_dim for case in details.COST_CASES] == [64, 64, 128, 128, 256, 256]
    with pytest.raises(ValueError, match="no row matches 'fluxx'"):
        select_cases(["fluxx"])


def test_backward_repeats_no_forward_and_accumulates_nothing():
    leaves = []

    def attend(q, k, v, causal):
        leaves.append(q)
        return eager(q, k, v, causal)

    call = pass_call(attend, SMALL.random_inputs("cpu"), True, "backward")
    assert torch.equal(call()["dq"], call()["dq"])
    assert len(leaves) == 1 and leaves[0].grad is None


@pytest.mark.parametrize("poison", [0.0, torch.nan])
def test_a_wrong_result_is_located_and_not_timed(poison):
    def wrong(q, k, v, causal):
        out = eager(q, k, v, causal).clone()
        out[1, 40, 2] = poison
        return out

    row = measure_row(SMALL, "forward", {"wrong": wrong, "right": eager}, "cpu")
    assert list(row.costs) == ["right"]
    assert row.failures["wrong"].endswith("off in batch 1, head 2")


def test_a_wrong_gradient_is_caught():
    def wrong(q, k, v, causal):
        k.register_hook(lambda grad: grad * 1.05)
        return eager(q, k, v, causal)

    assert "wrong result: dk" in measure_row(SMALL, "backward", {"wrong": wrong}, "cpu").failures["wrong"]


def test_the_reason_for_an_sdpa_refusal_comes_from_its_warnings():
    def refuse(*_):
        for text in (
            "Flash attention kernel not used because:",
            "Widths differ. (Triggered internally at x.cpp)",
        ):
            warnings.warn(text, stacklevel=1)
        raise RuntimeError("No available kernel. Aborting execution.")

    assert measure_row(SMALL, "forward", {FA2: refuse}, "cpu").failures == {FA2: "Widths differ."}


def test_forward_only_fa3_runs_forward_alone(run_dense, install_peer):
    install_peer(contenders.FORWARD_FA3_MODULE)
    install_peer(contenders.FA4_MODULE)
    status, tables = run_dense()
    (forward,), (backward,) = (table.rows for table in tables)
    assert status == 0 and not forward.failures and list(backward.failures) == [FA3]
    assert tables[0].ratios[0].of(forward) == pytest.approx(0.9)
    assert FA4 in forward.costs and FA4 in backward.costs


def test_a_full_fa3_runs_backward_too(run_dense, install_peer):
    install_peer(contenders.FULL_FA3_MODULE)
    (row,) = run_dense("--pass", "backward")[1][0].rows
    assert row.costs[FA3] == pytest.approx(0.9e-3)


def test_without_fa3_the_table_says_why(run_dense, tmp_path):
    status, tables = run_dense("--shapes", "1x32/16x2x16/8")
    assert status == 0 and all(FA3 not in row.costs for table in tables for row in table.rows)
    assert (
        "FA3 has no figure for any row: not installed (pip install fa3-fwd)"
        in (tmp_path / "run.md").read_text()
    )


def test_our_own_failure_sets_the_exit_status(run_dense, monkeypatch):
    monkeypatch.setattr(contenders, "ours", lambda q, k, v, causal: torch.zeros_like(q))
    assert run_dense("--pass", "forward", "--contenders", OURS)[0] == 1


def test_a_saved_run_renders_again_and_is_never_replaced(run_dense, tmp_path):
    run_dense()
    saved, table, plot = (tmp_path / f"run.{suffix}" for suffix in ("json", "md", "png"))
    before = saved.read_text(), table.read_text()
    table.unlink()
    plot.unlink()
    assert main(["render", str(saved)]) == 0
    assert plot.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="already exists"):
        run_dense()
    assert (saved.read_text(), table.read_text()) == before


def test_the_chosen_dtype_reaches_the_contenders_and_the_table(run_dense, monkeypatch):
    seen = set()

    def attend(q, k, v, causal):
        seen.add(q.dtype)
        return contenders.sdpa(q, k, v, causal)

    monkeypatch.setattr(contenders, "ours", attend)
    _, tables = run_dense("--dtype", "fp16", "--contenders", OURS, contenders.EFFICIENT)
    assert seen == {torch.float16}
    assert tables[0].title == "Forward in fp16"
    assert set(tables[0].rows[0].costs) == {OURS, contenders.EFFICIENT}


def test_rendering_another_json_is_refused(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"losses": []}))
    with pytest.raises(SystemExit, match="as the JSON of a benchmark"):
        main(["render", str(tmp_path / "other.json")])


def test_a_table_of_the_same_name_is_not_replaced(run_dense, tmp_path):
    (tmp_path / "run.md").write_text("my notes")
    with pytest.raises(SystemExit, match=r"run\.md already exists"):
        run_dense()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_explains_itself(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: python -m benchmarks {command}" in capsys.readouterr().out


def test_timing_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        main(["details", "--parts", "accuracy", "host"])


def test_errors_against_fp64_see_bf16_rounding():
    for table in accuracy.errors_against_fp64({"small": SMALL.random_inputs("cpu")}, causal=True).values():
        (row,) = table.rows
        assert len(row.costs) == 3 and all(5e-4 < error < 1e-2 for error in row.costs.values())


def test_details_print_every_part(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(details, "COST_CASES", [SMALL])
    monkeypatch.setattr(details, "DENSE_CASES", [SMALL])
    monkeypatch.setattr(details, "ACCURACY_CASE", SMALL)
    assert main(["details", "--out", str(tmp_path / "run.json")], "cpu") == 0
    printed = " ".join(capsys.readouterr().out.split())
    for expected in (
        "| 1.030 | 1.200 | 0.97 | 0.83 |",
        "randn + 8, v = randn + 4",
        "forward, gradients needed",
    ):
        assert expected in printed
