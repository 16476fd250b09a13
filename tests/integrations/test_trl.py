"""TRL's trainers, which train without complaint when documents mix or the reference model differs."""

import math
from unittest import mock

import pytest
import torch
import transformers

import flash_ext
from flash_ext.integrations.transformers.batching import step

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


def train(model, device, folder, half, prepare=id, **layout):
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
    prepare(trainer)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return losses, torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_every_layout_trains_as_padded_eager_attention_does(device, name, tmp_path):
    half = device == "cuda"
    exact = train(build(name), device, tmp_path, half=False)
    yardstick = train(build(name), device, tmp_path, half) if half else exact
    assert exact[0][1] < exact[0][0]
    for layout, settings in LAYOUTS.items():
        model = build(name)
        with watch() as calls:
            losses, update = train(model, device, tmp_path, half, flash_ext.patch, **settings)
        calls.assert_served()
        assert all(options.key_range is not None and options.mask is None for options in calls.attention)
        # Logged losses have the rounding of the logits, which the yardstick's two numbers need not show.
        torch.testing.assert_close(losses, exact[0], rtol=2**-8 if half else 1e-5, atol=0)
        assert_close(f"{layout} update", update, exact[1], yardstick[1], factor=3)


def dpo_trainer(model, device, folder):
    config = trl.DPOConfig(
        folder,
        max_steps=1,
        beta=1.0,  # The default of 0.1 would hide most of a difference between the two models.
        use_cpu=device == "cpu",
        bf16=True,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    pairs = {
        "prompt": ["3 4 5", "6 7"],
        "chosen": [" 8 9 10 11", " 12 13"],
        "rejected": [" 14 15", " 16 17 18"],
    }
    dataset = datasets.Dataset.from_dict(pairs)
    return trl.DPOTrainer(model, args=config, train_dataset=dataset, processing_class=tokenizer())


def load(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **settings)


@pytest.mark.parametrize("parts", [{}, {"attention": False}, {"mlp": False}], ids=str)
@pytest.mark.parametrize("patched", ["model", "trainer"])
def test_dpo_starts_from_a_loss_of_ln_2(device, patched, parts, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    model = load(tmp_path)
    if patched == "model":
        flash_ext.patch(model, **parts)
    trainer = dpo_trainer(model, device, tmp_path)
    if patched == "trainer":
        report = flash_ext.patch(trainer, **parts)
        assert {entry.path.partition(".")[0] for entry in report.replaced} == {"model", "ref_model"}
    with watch() as calls:
        trainer.train()
    assert calls.row_ops()[0] == 2 * 9 and not calls.handed_back
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_only_a_patched_models_own_setting_passes_the_patch_on(tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    model = load(tmp_path)
    report = flash_ext.patch(model)
    setting = model.config._attn_implementation

    def row_ops(setting):
        with watch() as calls:
            load(tmp_path, attn_implementation=setting)(torch.ones(1, 3, dtype=torch.long))
        return calls.row_ops()

    assert (row_ops(setting), row_ops("fext"), row_ops("sdpa")) == ((9, 4, 2), (0, 0, 0), (0, 0, 0))
    model.added = torch.nn.RMSNorm(8)
    assert "forward" not in vars(model.added)
    report.undo()
    assert row_ops(setting) == (0, 0, 0)


def test_a_trainer_without_a_reference_model(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    report = flash_ext.patch(transformers.Trainer(build("llama"), arguments))
    assert {entry.part for entry in report.replaced} == {"attention", "norms", "rope", "mlp"}


def grpo_completions(model, device, folder, prepare=id):
    """Of two steps, so that the second come from updated weights."""
    completions = []

    def reward(completion_ids, **_):
        completions.extend(completion_ids)
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(
        folder,
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config={"num_blocks": 16, "max_batch_tokens": 32},
        max_steps=2,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    dataset = datasets.Dataset.from_dict({"prompt": ["3 4 5", "6 7 8 9 10 11 12", "13", "14 15"]})
    trainer = trl.GRPOTrainer(model, reward, config, train_dataset=dataset, processing_class=tokenizer())
    prepare(trainer)
    trainer.train()
    return completions


def test_grpo_generates_by_continuous_batching(device, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    model, stock = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    with watch() as calls, mock.patch.object(step, "attn_kvcache", wraps=step.attn_kvcache) as paged:
        completions = grpo_completions(model, device, tmp_path, flash_ext.patch)
    calls.assert_served()
    assert paged.called and calls.counts["attn_bwd"] and len(completions) == 8
    if device == "cpu":  # In bf16, and from CUDA graphs, other tokens are drawn.
        assert completions == grpo_completions(stock, device, tmp_path)
        torch.testing.assert_close(model.state_dict(), stock.state_dict())
