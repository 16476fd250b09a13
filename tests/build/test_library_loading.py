import dataclasses
import runpy
import shutil

import pytest
import torch

from flash_ext._ops import library


def test_source_tree_without_libraries_says_how_to_build(tmp_path):
    (tmp_path / "_ops").mkdir()
    copy = shutil.copy(library.__file__, tmp_path / "_ops")
    with pytest.raises(ImportError, match=r"has not been built.*pip install \."):
        runpy.run_path(copy)


def test_facts_agree_with_what_was_loaded():
    info = library.build_info()
    assert bool(info.archs) == (info.no_cuda_reason is None) == (info.cuda_version is not None)
    assert library.cuda_library_loaded == (bool(info.archs) and torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"archs": (), "no_cuda_reason": "nvcc was not found"}, "nvcc was not found"),
        ({"archs": (90,), "no_cuda_reason": None}, "torch .* is not a CUDA build"),
    ],
)
def test_missing_kernels_give_the_reason_and_the_command(monkeypatch, facts, reason):
    info = dataclasses.replace(library.build_info(), **facts)
    monkeypatch.setattr(library, "build_info", lambda: info)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(RuntimeError, match=rf"{reason}.*FLASH_EXT_ARCHS=.* pip install \."):
        library.raise_no_cuda_kernels()
