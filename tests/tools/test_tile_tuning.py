"""The tile tuner, mostly with stand-ins for nvcc and the GPU."""

import ctypes
import dataclasses
import os
import re
import shutil

import pytest
import torch

from benchmarks import timing
from benchmarks.__main__ import main
from benchmarks.attention.cases import DENSE_CASES, Case, Inputs
from benchmarks.attention.contenders import eager
from benchmarks.attention.measure import pass_call
from benchmarks.tiles import run
from benchmarks.tiles.build import build, keeps, shipped_variants
from benchmarks.tiles.check import check_cases, locate_error
from benchmarks.tiles.command import CANDIDATES
from benchmarks.tiles.library import Call, LaunchError
from benchmarks.tiles.report import line_to_paste
from benchmarks.tiles.variants import (
    FAMILIES,
    HEAD_DIMS,
    LAUNCHES,
    LIBRARY_NAME,
    Variant,
    parse_list,
    select,
    write_manifest,
)
from tools.build import ROOT, BuildError
from tools.build.toolchain import find_nvcc

FORWARD = Variant.parse("90 64 fwd {3, 128, 3, 4, 4, false}", shipped=True)
OTHER_FORWARD = Variant.parse("90 64 fwd {2, 128, 3, 4, 4, true}")
DKV = Variant.parse("90 64 dkv {2, 128, 2, 4, 4, false}", shipped=True)
OTHER_DKV = Variant.parse("90 64 dkv {2, 96, 2, 4, 4, false}")
MICROSECONDS = {FORWARD: 100, OTHER_FORWARD: 80, DKV: 200, OTHER_DKV: 300}
SUMS_DQ = {75: (), 80: HEAD_DIMS, 86: HEAD_DIMS, 90: ("64", "96", "128", "192")}
SPILL = "Function properties for _Z1k\n 8 bytes stack frame, {0} bytes spill stores, {0} bytes spill loads"


@pytest.fixture(scope="module")
def shipped():
    return shipped_variants(os.environ)


class StandIn:
    """A library whose variants are the formula, each followed by its entry in `faults`."""

    device = "cpu"

    def __init__(self):
        self.faults = {}
        self.timed = []

    def bind(self, variant, case, tensors):
        def launch():
            assert variant.launch == "fwd" or tensors["out"].isfinite().all()
            inputs = Inputs(*(tensors[name].float() for name in Inputs._fields))
            results = pass_call(eager, inputs, case.causal, "both")()
            for name in LAUNCHES[variant.launch].results:
                tensors[name].copy_(results[name])
            self.faults.get(variant, len)(tensors)

        return launch

    def wait(self):
        pass

    def device_seconds(self, calls):
        self.timed += map(Variant.parse, calls)
        return {name: MICROSECONDS[Variant.parse(name)] * 1e-6 for name in calls}


@pytest.fixture
def library(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(run, "open_library", lambda directory, family: stand_in)
    monkeypatch.setattr(run, "check_cases", lambda dims, dtype: [Case.parse("", "2x40x4/2x64,causal")])
    monkeypatch.setattr(timing, "rotation_count", lambda input_bytes: 2)
    monkeypatch.setattr(timing, "device_seconds", stand_in.device_seconds)
    return stand_in


@pytest.fixture
def run_step(tmp_path):
    write_manifest(tmp_path, list(MICROSECONDS))
    return lambda *flags: main(["tiles", "run", str(tmp_path), "--shapes", "1x16x2x64", "1x8x1x32", *flags])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_launch_has_its_shipped_tiles_once(shipped, family):
    candidates = parse_list(CANDIDATES.read_text()) + [
        dataclasses.replace(each, shipped=False) for each in shipped
    ]
    for dims in HEAD_DIMS:
        variants = select(shipped, candidates, family, [dims])
        launches = [variant.launch for variant in variants if variant.shipped]
        separate = ["dkv"] if "dkv" in launches else ["dk", "dv"]
        fused = ["all" if "dkv" in launches or family != 90 else "dqk"] if dims in SUMS_DQ[family] else []
        assert launches == ["fwd", "dq", *separate, *fused]
        assert {(each.family, each.dims) for each in variants} == {(family, dims)}
        assert {variant.launch for variant in variants} == set(launches)
        assert len({variant.symbol for variant in variants}) == len(variants)


def test_sm80_also_tries_the_tiles_of_sm86(shipped):
    tiles = {n: {(each.launch, each.tiles) for each in select(shipped, [], n, ["128"])} for n in (80, 86)}
    assert tiles[80] > tiles[86]


def test_a_pasted_line_changes_its_launch_alone(shipped, tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    pasted = {
        Variant.parse("90 192_128 fwd {2, 16, 1, 2, 2, true}"): ("tiles.h", "forward"),
        Variant.parse("80 96 dq {1, 16, 16, 1, 0, 1}"): ("mma_tiles.h", "backward"),
    }
    for variant, (name, direction) in pasted.items():
        header = tmp_path / "csrc/attention/plan" / name
        top = rf"(constexpr Tiles {direction}_tiles\(.*\{{)"
        header.write_text(re.sub(top, rf"\1 {line_to_paste(variant)}", header.read_text()))
    assert set(shipped_variants(os.environ, tmp_path)) - set(shipped) == set(pasted)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("90 64 fwd {3, 128}", "cannot read"),
        ("89 64 fwd {1, 1, 1, 1, 1, 1}", "89 is not one of 75, 80, 86, 90"),
        ("90 65 fwd {1, 1, 1, 1, 1, 1}", "65 is not one of 64"),
        ("90 64 bwd {1, 1, 1, 1, 1, 1}", "bwd is not one of fwd"),
    ],
)
def test_a_bad_candidate_is_explained(tmp_path, line, complaint):
    (tmp_path / "list").write_text(f"# a comment\n\n{line}\n")
    with pytest.raises(SystemExit, match=complaint):
        main(["tiles", "build", str(tmp_path), "--family", "90", "--candidates", str(tmp_path / "list")])


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (SPILL.format(8), "8 bytes of spill stores"),
        ("ptxas info : Potential Performance Loss: wgmma instructions are serialized", "serialized"),
        ("roles.cuh(28): error: static assertion failed", "static assertion"),
    ],
)
def test_a_flawed_candidate_is_named_and_left_out(capsys, report, reason):
    assert keeps(OTHER_FORWARD, SPILL.format(0))
    assert not keeps(OTHER_FORWARD, report)
    (line,) = capsys.readouterr().out.splitlines()
    assert str(OTHER_FORWARD) in line and reason in line


def test_shipped_tiles_are_never_left_out(capsys):
    assert keeps(FORWARD, SPILL.format(8))
    assert "spill" in capsys.readouterr().out
    with pytest.raises(BuildError, match="does not compile"):
        keeps(FORWARD, "nvcc fatal : Unknown option")


@pytest.mark.slow
@pytest.mark.skipif(find_nvcc(os.environ) is None, reason="needs nvcc")
def test_real_variants_compile_and_link(shipped, tmp_path):
    variants = [each for each in select(shipped, [], 90, ["64"]) if each.launch in ("fwd", "dq")]
    assert build(variants, tmp_path, os.environ | {"FLASH_EXT_BUILD_DIR": str(tmp_path)}) == variants
    library = ctypes.CDLL(str(tmp_path / LIBRARY_NAME))
    assert all(hasattr(library, f"{each.symbol}_run") for each in variants)


def test_python_and_cpp_agree_on_the_call():
    members = re.search(r"struct Call \{(.*?)\};", (CANDIDATES.parent / "variant.cuh").read_text(), re.S)[1]
    assert re.findall(r"(\w+)[,;]", members) == [name for name, _ in Call._fields_]


def test_every_head_dim_has_shapes():
    assert set(map(run.kernel_dims, DENSE_CASES)) == set(HEAD_DIMS)
    for dims in HEAD_DIMS:
        assert set(map(run.kernel_dims, check_cases(dims, "bf16"))) == {dims}


def test_a_small_error_in_every_row_is_found():
    want = torch.randn(1, 50, 2, 64)
    assert locate_error(want.bfloat16(), want) is None
    assert "throughout" in locate_error((want * 1.02).bfloat16(), want)


def test_each_launch_is_ranked_and_ends_with_its_best(library, run_step, capsys):
    assert run_step() == 0
    forward, dkv = (re.sub(" +", " ", table) for table in capsys.readouterr().out.split("\n\n")[-2:])
    assert forward.splitlines()[2:] == [
        "| {2, 128, 3, 4, 4, true} | 80 | 80 | 1.000 |",
        "| {3, 128, 3, 4, 4, false} shipped | 100 | 100 | 1.250 |",
        "Best, for the top of forward_tiles() in tiles.h:",
        " if (tier == Tier::kPlain && dims == HeadDims{64, 64}) return {2, 128, 3, 4, 4, true};",
    ]
    assert dkv.endswith(f"Best, as shipped:\n {line_to_paste(DKV)}\n")


def refuse(tensors):
    raise LaunchError("too much shared memory")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tensors: tensors["dv"][1, 16:32, 0].zero_(), "dv .* within batch 1-1, row 16-31, head 0-0"),
        (lambda tensors: tensors["dk"][0, 39, 1, 5].fill_(torch.nan), "dk is not finite; 1 of .* row 39-39"),
        (refuse, "too much shared memory"),
    ],
)
def test_a_wrong_variant_is_located_and_not_timed(library, run_step, capsys, fault, message):
    library.faults[OTHER_DKV] = fault
    assert run_step() == 1
    assert re.search(f"WRONG {re.escape(str(OTHER_DKV))} on 2 x 40 .*{message}", capsys.readouterr().out)
    assert set(library.timed) == {FORWARD, OTHER_FORWARD, DKV}


def test_backward_is_not_judged_without_a_right_forward(library, run_step, capsys):
    library.faults = dict.fromkeys([FORWARD, OTHER_FORWARD], refuse)
    assert run_step() == 1
    assert capsys.readouterr().out.count("no forward is right") == 2
    assert not library.timed


def test_a_fault_on_the_gpu_names_its_variant(library, run_step):
    def fault(tensors):
        raise RuntimeError("an illegal memory access")

    library.faults[OTHER_FORWARD] = fault
    with pytest.raises(SystemExit, match=re.escape(f"{OTHER_FORWARD} left the GPU unusable")):
        run_step()


def test_run_explains_what_is_missing(run_step, tmp_path):
    with pytest.raises(SystemExit, match="holds no build"):
        main(["tiles", "run", str(tmp_path / "elsewhere")])
    with pytest.raises(SystemExit, match="has variants of 64"):
        run_step("--head-dims", "128")
    with pytest.raises(SystemExit, match="multiples of 8"):
        run_step("--shapes", "1x8x1x60")
