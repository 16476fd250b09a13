"""The examples, at sizes that take a moment and with no download."""

import json

import pytest
import torch

from benchmarks.attention.contenders import eager
from examples import real_activations, train_gpt

TINY_RUN = ["--device=cpu", "--steps=20", "--batch=4", "--context=32", "--layers=1", "--heads=1"]


@pytest.mark.parametrize(
    ("depth", "count", "layers"), [(30, 4, [0, 10, 19, 29]), (2, 4, [0, 1]), (12, 1, [11])]
)
def test_layers_are_spread_over_the_depth(depth, count, layers):
    assert real_activations.spread_over_depth(depth, count) == layers


def test_a_capture_holds_what_the_model_computed_and_can_be_checked_later(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    model, token_ids = transformers.LlamaForCausalLM(config), torch.randint(50, (1, 24))
    outputs = []
    projection = model.model.layers[2].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    plain_loss = model(token_ids, labels=token_ids).loss
    (dout,) = torch.autograd.grad(plain_loss, outputs[0])

    layers, loss = real_activations.capture(model, token_ids, 2)
    assert list(layers) == [0, 2] and loss == pytest.approx(plain_loss.item())
    out = eager(*(x.float() for x in layers[2][:3]), causal=True).flatten(2)
    assert (out - outputs[0]).norm() < 0.02 * outputs[0].norm()
    torch.testing.assert_close(layers[2].dout.flatten(2), dout.bfloat16())

    real_activations.save(tmp_path / "capture.pt", layers, "a tiny model")
    assert real_activations.main(["--load", str(tmp_path / "capture.pt"), "--device=cpu"]) == 0
    assert capsys.readouterr().out.count("is at most") == len(real_activations.COMPARISONS)


def test_another_file_is_neither_loaded_nor_overwritten(tmp_path):
    path = tmp_path / "notes.pt"
    path.write_text("my notes")
    with pytest.raises(SystemExit, match="as a capture written by --save"):
        real_activations.main(["--load", str(path)])
    with pytest.raises(SystemExit):
        real_activations.main(["--save", str(path)])
    assert path.read_text() == "my notes"


def test_training_learns_and_the_curves_agree(tmp_path):
    assert train_gpt.main([*TINY_RUN, "--eager", "--out", str(tmp_path / "run.json")]) == 0
    losses = json.loads((tmp_path / "run.json").read_text())["losses"]
    assert losses["flash_ext"][-1] < losses["flash_ext"][0] - 0.5
    assert losses["flash_ext"] == pytest.approx(losses["SDPA"], abs=1e-4)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_text_shorter_than_the_context_is_refused(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("too short")
    with pytest.raises(SystemExit):
        train_gpt.main([*TINY_RUN, "--text", str(tmp_path / "short.txt")])
    assert "needs more than the context" in capsys.readouterr().err
