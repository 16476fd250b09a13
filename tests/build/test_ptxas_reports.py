from pathlib import Path

import pytest

from tools.build.ptxas import findings_in

ATTENTION = Path("csrc/attention/instances/fwd_hdim64_fp16_sm90.cu")
NORM = Path("csrc/norm/forward.cu")


def report(*, stack=0, spill=0):
    return (
        "ptxas info    : Compiling entry function '_Z6kernelPf' for 'sm_90a'\n"
        "ptxas info    : Function properties for _Z6kernelPf\n"
        f"    {stack} bytes stack frame, {spill} bytes spill stores, {spill} bytes spill loads\n"
        "ptxas info    : Used 168 registers, used 1 barriers\n"
    )


def test_clean_report():
    assert findings_in(ATTENTION, report(stack=16)) == []


@pytest.mark.parametrize(("source", "fails"), [(ATTENTION, True), (NORM, False)])
def test_spills_fail_attention_and_warn_elsewhere(source, fails):
    (finding,) = findings_in(source, report() + report(stack=40, spill=40))
    assert finding.fails_strict_build == fails
    assert str(finding) == f"{source}: 40 bytes of spill stores and 40 of loads in _Z6kernelPf"


@pytest.mark.parametrize(("tier", "findings"), [(0, 1), (1, 0)], ids=["plain", "general"])
def test_only_the_general_tier_may_spill(tier, findings):
    name = f"_ZN9flash_ext9attention4sm9014forward_kernelINS1_13ForwardConfigILNS0_4TierE{tier}EEEEEv"
    assert len(findings_in(ATTENTION, report(spill=8).replace("_Z6kernelPf", name))) == findings


@pytest.mark.parametrize("source", [ATTENTION, NORM])
@pytest.mark.parametrize(
    "line",
    [
        "Potential Performance Loss: wgmma.mma_async instructions are serialized due to ill formed pipeline",
        "warpgroup.wait is injected in around line 99 by compiler to allow use of registers defined by GMMA",
        "Potential Performance Loss: 'setmaxnreg' ignored; unable to determine register count at entry.",
        "setmaxnreg ignored to maintain minimum register requirements",
    ],
)
def test_pipeline_faults_fail_anywhere(source, line):
    (finding,) = findings_in(source, f"ptxas info    : {line}\n{report()}")
    assert finding.fails_strict_build
    assert line in finding.message
