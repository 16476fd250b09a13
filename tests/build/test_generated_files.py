from tools.build import ROOT
from tools.build.generate import BANNER, KERNEL_TABLE, generated_files, write_generated_files
from tools.build.table import INSTANCE_DIR


def test_checked_in_files_are_current():
    paths = [*(ROOT / INSTANCE_DIR).iterdir(), ROOT / KERNEL_TABLE]
    checked_in = {path.relative_to(ROOT): path.read_text() for path in paths}
    assert checked_in == generated_files(), "run `python -m tools.build.generate`"


def test_instance_registers_what_its_name_says():
    text = generated_files()[INSTANCE_DIR / "bwd_hdim192_128_fp16_sm90.cu"]
    assert '#include "attention/sm90/backward_launch.cuh"' in text
    assert "sm90::register_backward<DType::kFloat16, 192, 128>()" in text


def test_an_sm80_instance_serves_both_sizes_of_shared_memory():
    text = generated_files()[INSTANCE_DIR / "fwd_hdim96_bf16_sm80.cu"]
    for family in ("kSm80", "kSm86"):
        assert f"mma::register_forward<Family::{family}, DType::kBFloat16, 96, 96>()" in text


def test_generator_changes_only_its_own_stale_files(tmp_path):
    directory = tmp_path / INSTANCE_DIR
    directory.mkdir(parents=True)
    write_generated_files(tmp_path)
    current, edited = directory / "fwd_hdim96_fp16_sm90.cu", directory / "fwd_hdim64_fp16_sm90.cu"
    written_at = current.stat().st_mtime_ns
    edited.write_text("edited")
    (directory / "dropped_row.cu").write_text(BANNER)
    (directory / "handwritten.cu").write_text("mine")

    write_generated_files(tmp_path)

    assert current.stat().st_mtime_ns == written_at
    assert edited.read_text().startswith(BANNER)
    assert not (directory / "dropped_row.cu").exists()
    assert (directory / "handwritten.cu").read_text() == "mine"
