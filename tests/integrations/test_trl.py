"""TRL's SFTTrainer, which trains without complaint on a backend that lets packed documents mix."""

import pytest
import torch

import flash_ext

from .harness import assert_close, watch
from .models import VOCAB, build, tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

LENGTHS = (9, 3, 12, 5, 7, 2)
LAYOUTS = {
    "padded": {},
    "packed": {"packing": True},
    "padding-free": {"padding_free": True, "max_length": None},
}


def train(model, device, folder, half, **layout):
    """Two steps on one batch of all documents. Returns the losses, and the change of the weights."""
    generator = torch.Generator().manual_seed(1)
    documents = [torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in LENGTHS]
    settings = {"max_length": 16, "per_device_train_batch_size": len(LENGTHS), "max_steps": 2}
    config = trl.SFTConfig(
        folder,
        **settings | layout,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=device == "cpu",
        bf16=half,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    dataset = datasets.Dataset.from_dict({"input_ids": documents})
    trainer = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer())
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """accelerate remembers its device and precision in a global."""
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_every_layout_trains_as_padded_eager_attention_does(device, name, tmp_path):
    half = device == "cuda"
    exact = train(build(name), device, tmp_path, half=False)
    yardstick = train(build(name), device, tmp_path, half) if half else exact
    assert exact[0][1] < exact[0][0]
    for layout, settings in LAYOUTS.items():
        model = build(name)
        flash_ext.patch(model)
        with watch() as calls:
            losses, update = train(model, device, tmp_path, half, **settings)
        calls.assert_served()
        assert all(options.key_range is not None and options.mask is None for options in calls.attention)
        # Logged losses have the rounding of the logits, which the yardstick's two numbers need not show.
        torch.testing.assert_close(losses, exact[0], rtol=2**-8 if half else 1e-5, atol=0)
        assert_close(f"{layout} update", update, exact[1], yardstick[1], factor=3)
