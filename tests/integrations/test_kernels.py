"""The export for the `kernels` library, loaded by that library, by transformers and by TRL's command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flash_ext
from tests.attention import harness
from tools.build import ROOT
from tools.build.table import INSTANCES

from . import models
from .flash_op import counted_ops

REPO_ID = "someone/fext"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def export(directory, *flags):
    env = os.environ | {"FLASH_EXT_ARCHS": "none", "FLASH_EXT_BUILD_DIR": "build/test-export"}
    command = [sys.executable, "-m", "tools.hub", directory, *flags]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    pytest.importorskip("kernels")
    directory = tmp_path_factory.mktemp("export") / "a kernel"
    result = export(directory)
    assert result.returncode == 0, result.stdout + result.stderr
    return directory


@pytest.fixture
def kernel(project, monkeypatch):
    from kernels import get_kernel

    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO_ID}={project}")
    return get_kernel(REPO_ID, version=1)


def test_manifest_lists_every_source_once_with_its_architectures(tmp_path):
    tomllib = pytest.importorskip("tomllib")
    assert export(tmp_path, "--no-build", "--repo-id", REPO_ID, "--license", "mit").returncode == 0
    assert {path.name for path in tmp_path.iterdir()} == {"build.toml", "flake.nix", "csrc", "torch-ext"}
    manifest = tomllib.loads((tmp_path / "build.toml").read_text())
    assert (manifest["general"]["hub"]["repo-id"], manifest["general"]["license"]) == (REPO_ID, "mit")

    listed = [
        (src, table["cuda-capabilities"]) for table in manifest["kernel"].values() for src in table["src"]
    ]
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "csrc").rglob("*") if path.is_file()}
    assert sorted(src for src, _ in listed) == sorted(sources - {"csrc/host_module.cpp"})
    assert all((tmp_path / src).is_file() for src in [*dict(listed), *manifest["torch"]["src"]])
    expected = {75: ["7.5+PTX"], 80: ["8.0+PTX"], 90: ["9.0a"]}
    assert all(dict(listed)[str(each.source)] == expected[each.family.arch] for each in INSTANCES)


def test_the_builders_parser_accepts_the_manifest_and_can_refuse_one(tmp_path):
    pytest.importorskip("kernels", minversion="0.19")
    from tools.build import BuildError
    from tools.hub.manifest import validate

    assert "parser accepts" in export(tmp_path, "--no-build").stdout
    manifest = tmp_path / "build.toml"
    manifest.write_text(manifest.read_text().replace("cuda-flags", "nvcc-flags"))
    with pytest.raises(BuildError, match=r"rejects build\.toml"):
        validate(tmp_path)


def test_every_build_carries_the_licences(project):
    for name in ("LICENSE", "NOTICE"):
        texts = {(variant / name).read_text() for variant in (project / "build").iterdir()}
        assert texts == {(ROOT / name).read_text()}


def test_nothing_is_overwritten_and_bad_ids_are_refused(tmp_path):
    (tmp_path / "build.toml").write_text("mine")
    assert "not an empty directory" in export(tmp_path).stderr
    assert "without 'flash'" in export(tmp_path / "new", "--repo-id", "someone/flash-ext").stderr
    assert "owner/name" in export(tmp_path / "new", "--repo-id", "fext").stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("build.toml", "mine")]


LOAD = """
import pathlib, sys, time, torch
start = time.process_time()
import kernels
kernel = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
print(time.process_time() - start)
assert kernel.attn_fwd(*torch.ones(3, 1, 4, 2, 8)).eq(1).all()
assert not {"flash_ext", "transformers"} & sys.modules.keys() and not torch.cuda.is_initialized()
"""


def test_loads_quickly_with_no_compiler_and_without_the_package(project, tmp_path):
    """From symlinks, as in the Hub's cache. The limit is on processor time, which load does not stretch."""
    for index, path in enumerate(path for path in (project / "build").rglob("*") if path.is_file()):
        blob, link = tmp_path / f"blob{index}", tmp_path / "snapshot" / path.relative_to(project)
        blob.write_bytes(path.read_bytes())
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    env = os.environ | OFFLINE | {"PATH": str(tmp_path)}
    seconds = subprocess.check_output(
        [sys.executable, "-c", LOAD, "snapshot"], cwd=tmp_path, env=env, text=True
    )
    assert float(seconds) < 2.5


def check_beside_the_package(kernel, device):
    def through_the_kernel(q, k, v):
        return kernel.attn_fwd(q, k, v, causal=True, return_lse=True)

    tensors = harness.make_tensors(device, True, lengths=(40, 40))
    with counted_ops(kernel.__name__) as counts:
        results = harness.run(*tensors, function=through_the_kernel)
        normed = kernel.rms_norm(tensors[0])
    assert {"attn_fwd_train", "attn_bwd", "rms_norm_no_grad"} <= counts.keys()
    harness.assert_same(results, harness.run(*tensors, causal=True))
    assert torch.equal(normed, flash_ext.rms_norm(tensors[0]))


def test_has_ops_of_its_own_beside_the_installed_package(kernel):
    check_beside_the_package(kernel, "cpu")
    assert callable(kernel.flash_attn.flash_attn_varlen_func) and not hasattr(
        kernel, "flash_attn_varlen_func"
    )


def test_a_cuda_export_matches_the_package(cuda):
    kernels = pytest.importorskip("kernels")
    if not any(ROOT.glob("build/hub/build/*-cu[0-9]*")):
        pytest.skip("run `python -m tools.hub build/hub` first")
    check_beside_the_package(kernels.get_local_kernel(ROOT / "build/hub"), cuda)


@pytest.mark.filterwarnings(r"ignore:\s*No kernel mapping found")
def test_kernelize_replaces_layers(kernel, project):
    import kernels

    @kernels.use_kernel_forward_from_hub("SiluAndMul")
    class Gate(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.silu(x[..., :48]) * x[..., 48:]

    model, gate = models.build("llama"), Gate()
    inputs, _ = models.batch("llama", "cpu")

    def run():
        out = gate(model(**inputs).logits)
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    expected = run()
    names = kernel.layers.__all__
    mapping = {name: {"cpu": kernels.LocalLayerRepository(project, layer_name=name)} for name in names}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        for module in (model, gate):
            kernels.kernelize(module, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device="cpu")
    with counted_ops(kernel.__name__) as counts:
        actual = run()
    assert {"rms_norm_bwd", "glu_bwd"} <= counts.keys()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bart", "t5"])
def test_transformers_attends_through_it(kernel, name):
    inputs, real = models.batch(name, "cpu", "left")
    with counted_ops(kernel.__name__) as counts:
        logits = models.build(name, REPO_ID)(**inputs).logits
    assert counts["attn_fwd_train"]
    expected = models.build(name)(**inputs).logits[real]
    torch.testing.assert_close(logits[real], expected, rtol=0, atol=2e-5 * expected.abs().max().item())


def test_generating_with_a_static_cache_matches_eager(kernel):
    """With the mask function that transformers picks for a kernel, the prompt would see unwritten keys."""
    inputs, _ = models.batch("llama", "cpu")
    options = {"cache_implementation": "static", "max_new_tokens": 3, "output_logits": True}
    ours, eager = (
        models.build("llama", backend).generate(**inputs, **options, return_dict_in_generate=True).logits
        for backend in (REPO_ID, "eager")
    )
    torch.testing.assert_close(ours, eager)


def test_a_model_compiles_as_one_graph(kernel):
    model, (inputs, _) = models.build("llama", REPO_ID), models.batch("llama", "cpu")
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend="eager")(**inputs, use_cache=False).logits
    torch.compiler.reset()
    torch.testing.assert_close(logits, model(**inputs).logits)


def test_a_model_that_would_ignore_it_is_refused(kernel):
    with pytest.raises(ValueError, match="cannot serve Bloom"):
        models.build("bloom", REPO_ID)
    assert models.build("bloom").config._attn_implementation == "eager"


# Python runs this file when it starts. It only watches: the command imports nothing of ours.
SPY = """
import pathlib, sys
if any(word.endswith("sft.py") for word in sys.orig_argv):
    import torch
    impl = torch.library.Library.impl
    def watched_impl(library, op, kernel, key="", **options):
        def note(*args, **kwargs):
            pathlib.Path("called", op._opname).touch()
            return kernel(*args, **kwargs)
        ours = library.ns.startswith("_flash_ext") and key == "CPU"
        return impl(library, op, note if ours else kernel, key, **options)
    torch.library.Library.impl = watched_impl
"""


@pytest.mark.slow
def test_trl_sft_trains_packed_through_it_with_no_user_code(project, tmp_path):
    trl = Path(sys.executable).with_name("trl")
    if not trl.exists():
        pytest.skip("needs TRL")
    import tokenizers
    import transformers

    model = models.build("llama")
    model.save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(models.VOCAB)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(tmp_path / "model")
    documents = [torch.randint(3, models.VOCAB, (length,)) for length in (5, 9, 12, 7, 4)]
    for directory in ("data", "called"):
        (tmp_path / directory).mkdir()
    lines = (json.dumps({"input_ids": ids.tolist()}) for ids in documents)
    (tmp_path / "data/train.jsonl").write_text("\n".join(lines))
    (tmp_path / "sitecustomize.py").write_text(SPY)

    flags = (
        f"--attn_implementation {REPO_ID} --model_name_or_path model --dataset_name data --output_dir out "
        "--packing --max_length 24 --max_steps 1 --logging_steps 1 --use_cpu --bf16 false --report_to none"
    )
    env = os.environ | OFFLINE | {"LOCAL_KERNELS": f"{REPO_ID}={project}", "HF_HOME": str(tmp_path / "cache")}
    env |= {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([trl, "sft", *flags.split()], cwd=tmp_path, env=env, check=True)

    assert {"attn_fwd_train", "attn_bwd"} <= {path.name for path in (tmp_path / "called").iterdir()}
    loss = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"][0][
        "loss"
    ]
    total = sum(model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in documents)
    assert loss == pytest.approx(total / sum(len(ids) - 1 for ids in documents), rel=1e-5)
