"""patch(loss=True): a model has the loss and the gradients that it had, and no logits."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flash_ext
from tests.support.accuracy import relative_error

from .harness import watch
from .models import LENGTH, VOCAB, build
from .processes import run_ranks

ONLY_LOSS = {"attention": False, "norms": False, "rope": False, "mlp": False, "loss": True}


def pair(name="llama", device="cpu", **changes):
    """The stock model and a patched one."""
    stock = build(name, **changes).to(device).train()
    model = copy.deepcopy(stock)
    flash_ext.patch(model, **ONLY_LOSS)
    return stock, model


def batch(device="cpu", rows=4):
    ids = torch.randint(3, VOCAB, (rows, LENGTH), generator=torch.Generator().manual_seed(1)).to(device)
    prompt = torch.arange(LENGTH, device=device) < torch.arange(rows, device=device)[:, None]
    return {"input_ids": ids, "labels": ids.masked_fill(prompt, -100)}


def step(model, inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    return output, torch.cat(
        [(x.full_tensor() if isinstance(x, DTensor) else x).flatten() for x in gradients]
    )


def assert_same_step(stock, model, inputs, handed_back=None, tolerance=1e-5):
    expected, expected_gradients = step(stock, inputs)
    with watch() as calls:
        output, gradients = step(model, inputs)
    assert output.loss.dtype == expected.loss.dtype
    assert relative_error(output.loss, expected.loss) < tolerance
    assert relative_error(gradients, expected_gradients) < tolerance
    if handed_back:
        assert len(calls.handed_back) == 1 and handed_back in calls.handed_back[0]
        torch.testing.assert_close(output.logits, expected.logits)
    else:
        assert calls.counts["linear_cross_entropy"] == 1 and not calls.handed_back
        assert output.logits is None


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("gpt_oss", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("t5", {}),
    ],
)
def test_architectures(device, name, changes):
    assert_same_step(*pair(name, device, **changes), batch(device))


def test_the_arguments_of_transformers_loss(device):
    inputs = batch(device)
    extras = {"num_items_in_batch": torch.tensor(7), "shift_labels": inputs["labels"].flip(1)}
    assert_same_step(*pair(device=device), inputs | extras)


def test_autocast(device):
    stock, model = pair(device=device)
    for each in (stock, model):
        each.forward = torch.autocast(device, torch.bfloat16)(each.forward)
    assert_same_step(stock, model, batch(device), tolerance=0.02)


def test_logits_stay_unless_it_trains_with_labels():
    stock, model = pair()
    inputs = batch()
    expected = stock(**inputs).logits
    assert torch.equal(model(inputs["input_ids"]).logits, expected)
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, expected)
    assert model(**inputs, return_dict=False)[1] is None
    assert torch.equal(model.eval()(**inputs).logits, expected)


def test_the_report_undo_and_copies():
    stock = build("llama").train()
    model = copy.deepcopy(stock)
    assert all(entry.part != "loss" for entry in flash_ext.patch(copy.deepcopy(stock)).replaced)
    report = flash_ext.patch(model, **ONLY_LOSS)
    assert [(entry.part, entry.path) for entry in report.replaced] == [("loss", "")]
    assert_same_step(stock, pickle.loads(pickle.dumps(model)), batch())
    with pytest.raises(ValueError, match=r"target\[0\] must be between"):
        model(batch()["input_ids"], labels=torch.full((4, LENGTH), VOCAB))
    assert type(model.lm_head(torch.ones(64))) is torch.Tensor
    report.undo()
    assert "forward" not in vars(model.lm_head)
    assert model(**batch()).logits is not None
    assert "no language model" in flash_ext.patch(nn.Linear(2, 2), **ONLY_LOSS).left[0].detail


def mean_loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, VOCAB), labels.flatten(), **options)


def rules_a_word_out(logits, labels):
    logits[..., 0] = -1e4
    return mean_loss(logits, labels)


@pytest.mark.parametrize(
    ("loss", "handed_back"),
    [
        (lambda x, y: mean_loss(x[..., :-1, :].contiguous(), y[:, 1:], label_smoothing=0.2), None),
        (lambda x, y: mean_loss(2 * (x.float() / 3).tanh(), y, reduction="none").square().sum(), None),
        (lambda x, y: nn.CrossEntropyLoss()(x[y > 9], y[y > 9]), None),
        (lambda x, y: mean_loss(x, y, weight=torch.linspace(1, 2, VOCAB)), "cross_entropy"),
        (lambda x, y: x.logsumexp(-1).mean() + mean_loss(x, y), "logsumexp"),
        (lambda x, y: mean_loss(x, y) + x.softmax(-1)[..., 0].mean(), "softmax"),
        (lambda x, y: mean_loss(torch.cat([x * 2, x]), torch.cat([y, y])), "cat"),
        (lambda x, y: mean_loss(x * -1, y), "__mul__"),
        (lambda x, y: mean_loss(torch.linspace(0, 1, VOCAB) + x, y), "add"),
        (lambda x, y: functional.cross_entropy(x[..., :50].reshape(-1, 50), y.flatten() % 50), "__getitem__"),
        (rules_a_word_out, "__setitem__"),
    ],
)
def test_a_loss_of_ones_own(loss, handed_back):
    stock, model = pair()
    for each in (stock, model):
        each.loss_function = lambda logits, labels, **_: loss(logits, labels)
    assert_same_step(stock, model, batch(), handed_back)


def test_a_function_that_would_lose_the_gradient_is_refused():
    _, model = pair()
    model.loss_function = lambda logits, labels, **_: checkpoint(
        lambda x, _: x.sum(), logits, torch.ones(1, requires_grad=True), use_reentrant=True
    )
    with pytest.raises(RuntimeError, match="without loss=True"):
        model(**batch())


def test_a_hook_on_the_head_sees_logits():
    stock, model = pair()
    for each in (stock, model):
        each.lm_head.register_forward_hook(lambda module, args, logits: logits.clamp(max=1))
    assert_same_step(stock, model, batch(), "hook")


def test_a_head_that_accelerate_places():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, model = pair()
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))
    assert_same_step(stock, model, batch())
    assert type(model.lm_head(torch.ones(64))) is torch.Tensor


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("settings", "handed_back"),
    [
        ({"target_modules": ["q_proj"]}, None),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, None),
        ({"target_modules": ["q_proj", "lm_head"]}, None),
        ({"target_modules": ["lm_head"], "use_dora": True}, "uses its logits"),
    ],
    ids=["frozen", "trained", "lora", "dora"],
)
def test_peft_on_the_head(settings, handed_back, patch_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **settings))

    stock, model = map(adapted, pair() if patch_first else (build("llama").train(), build("llama").train()))
    if not patch_first:
        flash_ext.patch(model, **ONLY_LOSS)
    assert_same_step(stock, model, batch(), handed_back)


def test_it_compiles_as_one_graph(device):
    stock, model = pair("gemma2", device, num_hidden_layers=1, layer_types=["full_attention"])
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    expected, expected_gradients = step(stock, batch(device))
    output, gradients = step(torch.compile(model, fullgraph=True, backend=backend), batch(device))
    assert output.logits is None and "linear_cross_entropy" in graphs[0]
    torch.testing.assert_close((output.loss, gradients), (expected.loss, expected_gradients))
    assert type(model.lm_head(torch.ones(64, device=device))) is torch.Tensor


def test_trainer_with_gradient_accumulation(device, tmp_path):
    def train(model):
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            optim="sgd",
            learning_rate=0.5,
            max_grad_norm=0,
            logging_steps=1,
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to="none",
        )
        rows = [
            {"input_ids": ids, "labels": labels} for ids, labels in zip(*batch(rows=8).values(), strict=True)
        ]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:2]], list(model.parameters())

    stock, model = pair()
    expected = train(stock)
    with watch() as calls:
        actual = train(model)
    assert calls.counts["linear_cross_entropy"] == 4 and not calls.handed_back
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def sharded(parts, **settings):
    def parallelize(model):
        for part in (*model.model.layers, *parts(model), model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **settings)
        return model

    return parallelize


def check_data_parallel():
    """Each rank has its own rows. The head is part of the root, alone, or one unit with the last norm."""
    inputs = {name: x.chunk(2)[dist.get_rank()] for name, x in batch().items()}
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    for parallelize, tolerance in (
        (nn.parallel.DistributedDataParallel, 1e-5),
        (sharded(lambda model: []), 1e-5),
        (sharded(lambda model: [model.lm_head]), 1e-5),
        (sharded(lambda model: [[model.model.norm, model.lm_head]]), 1e-5),
        (sharded(lambda model: [[model.model.norm, model.lm_head]], mp_policy=in_bf16), 0.02),
    ):
        stock, model = map(parallelize, pair(num_hidden_layers=1))
        for _ in range(2):
            assert_same_step(stock, model, inputs, tolerance=tolerance)


def test_ddp_and_fsdp(tmp_path):
    run_ranks(2, tmp_path, check_data_parallel)
