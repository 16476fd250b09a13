"""A page's samples run in order and share their names. context.py has the names that they may assume."""

import pytest
import torch

from tests.attention import harness
from tools.build import ROOT

from .context import Namespace, export_kernel
from .samples import run, samples_of

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if samples_of(page)]
# By a piece of the sample's text.
NOT_RUNNABLE = {
    "context_parallel(mesh": "PyTorch's ring needs GPUs; test_distributed_sequences.py works around that",
}


def name_of(page):
    return page.name


@pytest.fixture(autouse=True)
def _leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if torch.nn.attention.current_flash_attention_impl():
        torch.nn.attention.restore_flash_attention_impl()


def check_page(page, device):
    namespace = Namespace()
    for sample in samples_of(page):
        if any(piece in sample for piece in NOT_RUNNABLE):
            continue
        if "get_local_kernel" in sample:
            export_kernel("build/hub")
        run(sample, page, namespace, device)
        for result in namespace.keys() & {"out", "y", "restored"}:
            assert namespace[result].isfinite().all(), sample.strip()


@pytest.mark.filterwarnings(r"ignore:\s*No kernel mapping found")
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_samples_run_on_the_cpu(page):
    check_page(page, "cpu")


@pytest.mark.parametrize("page", [page for page in PAGES if 'device="cuda"' in page.read_text()], ids=name_of)
def test_samples_run_as_written(page, cuda):
    for dim in (64, 128):
        harness.skip_unless_built(cuda, torch.bfloat16, (dim, dim))
    check_page(page, cuda)


def test_no_page_is_missed_and_no_exemption_is_stale():
    assert ROOT / "README.md" in PAGES
    samples = [sample for page in PAGES for sample in samples_of(page)]
    assert all(sum(piece in sample for sample in samples) == 1 for piece in NOT_RUNNABLE)


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("flash_ext.attn_fwd(q, k, v, is_causal=True)", TypeError, "is_causal"),
        ("flash_ext.swiglu(x, nowhere)", NameError, "nowhere"),
        ("out = (", SyntaxError, r"page\.md, line 4"),
        ('geglu(gate, up, *, approximate="tanh")', AssertionError, "approximate='none'"),
    ],
)
def test_a_wrong_sample_fails(tmp_path, code, error, message):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n```python\n{code}\n```\n")
    with pytest.raises(error, match=message):
        check_page(page, "cpu")
