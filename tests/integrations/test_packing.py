"""Packed documents stay apart, and only the text's own attention is divided."""

import copy
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_ext
from flash_ext.integrations.transformers import masks

from .harness import assert_close, assert_matches, place, watch, widened, working_type
from .models import DECODERS, LENGTH, VOCAB, batch, build, qwen_vl

DOCUMENTS = ((3, 8, 3), (14,), (1, 13))


def pair(name, device, **changes):
    eager = place(build(name, **changes), device)
    model = place(build(name, None, **changes), device)
    flash_ext.patch(model, norms=False, rope=False, mlp=False)
    return model, eager


def positions(device, documents=DOCUMENTS):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in documents]).to(device)


def each_document_alone(ids, documents=DOCUMENTS):
    def forward(model):
        rows = [row[None].split(lengths, 1) for row, lengths in zip(ids, documents, strict=True)]
        return torch.cat([torch.cat([model(document).logits for document in row], 1) for row in rows])

    return forward


def packed(name, device, way):
    inputs, real = batch(name, device, "all ones" if way == "mask of ones" else None)
    inputs["position_ids"] = positions(device)
    if way == "no cache":
        inputs["use_cache"] = False
    if way == "boundaries":
        ends = torch.tensor([0, *itertools.chain(*DOCUMENTS), 0, 0], device=device).cumsum(0).int()
        inputs |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}
    return inputs, real, each_document_alone(inputs["input_ids"])


@pytest.mark.parametrize("way", ["defaults", "mask of ones", "no cache", "boundaries"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_documents_do_not_see_each_other(device, name, way):
    calls = assert_matches(*pair(name, device), *packed(name, device, way))
    calls.assert_served()
    assert all(options.key_range is not None and options.mask is None for options in calls.attention)


@pytest.mark.parametrize("way", ["defaults", "mask of ones", "no cache", "boundaries"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "modernbert"])
def test_they_stay_apart_when_attention_is_handed_back(cuda_limits, name, way):
    calls = assert_matches(*pair(name, "cpu"), *packed(name, "cpu", way))
    assert calls.handed_back and not calls.attention


def test_a_pattern_that_is_scanned_in_blocks(device, monkeypatch):
    monkeypatch.setattr(masks, "_ELEMENTS_PER_BLOCK", 4 * 3 * LENGTH)
    assert_matches(*pair("llama4_text", device), *batch("llama4_text", device)).assert_served()


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_gradient_checkpointing(device, reentrant):
    model, eager = pair("llama", device)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches(model, eager, *packed("llama", device, "mask of ones")).assert_served()


def test_compiled_as_one_graph(device):
    model, eager = pair("mistral", device)
    inputs, _, alone = packed("mistral", device, "defaults")
    torch.compiler.reset()
    with torch.no_grad():
        actual = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs).logits
        assert_close("logits", actual, alone(widened(eager)), alone(eager))


def test_positions_that_pass_no_hook_or_are_positional():
    model, _ = pair("llama", "cpu")
    ids, ours = batch("llama", "cpu")[0]["input_ids"], positions("cpu")
    expected = model.model(ids, position_ids=ours).last_hidden_state
    assert torch.equal(model.model.forward(ids, position_ids=ours).last_hidden_state, expected)
    assert torch.equal(model.model(ids, None, ours).last_hidden_state, expected)


def test_a_packed_row_may_be_padded(device):
    documents = ((3, 8, 3), (6, 4, 4), (1, 13))  # The second row's last four tokens are padding.
    inputs, real = batch("llama", device, "right")
    inputs["position_ids"] = positions(device, documents)
    alone = each_document_alone(inputs["input_ids"], documents)
    assert_matches(*pair("llama", device), inputs, real, alone).assert_served()


@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_padding_and_skipped_positions_start_no_document(device, padding, filler):
    inputs, real = batch("llama", device, padding)
    inputs["position_ids"] = (3 * real.cumsum(1) - 3).masked_fill(~real, filler)
    assert_matches(*pair("llama", device), inputs, real).assert_served()


def test_tokens_that_continue_a_cache_see_it(device):
    ids = batch("llama", device)[0]["input_ids"]

    def in_two_steps(model):
        later = torch.arange(7, LENGTH, device=device)[None]
        cache = model(ids[:, :7]).past_key_values
        return model(ids[:, 7:], position_ids=later, past_key_values=cache).logits

    assert_matches(*pair("llama", device), forward=in_two_steps).assert_served()


def test_cross_attention_of_the_same_length_is_not_divided(device):
    model, eager = pair("bert", device, is_decoder=True, add_cross_attention=True)
    ids, memory = batch("bert", device)[0]["input_ids"], torch.randn(3, LENGTH, 64, device=device)

    def run(model, ids, memory, **more):
        return model(ids, encoder_hidden_states=memory.to(model.dtype), **more).logits

    def alone(model):
        rows = zip(ids[:, None], memory[:, None], DOCUMENTS, strict=True)
        return torch.cat([torch.cat([run(model, x, m) for x in row.split(n, 1)], 1) for row, m, n in rows])

    calls = assert_matches(
        model,
        eager,
        eager_forward=alone,
        forward=lambda m: run(m, ids, memory, position_ids=positions(device)),
    )
    calls.assert_served()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


def test_documents_are_found_once_and_only_where_positions_are_given():
    model, _ = pair("qwen3", "cpu")
    inputs, _, _ = packed("qwen3", "cpu", "defaults")
    with Operations() as given:
        model(**inputs)
    assert given.names.count("amin") == 1 and "_local_scalar_dense" not in given.names
    with Operations() as plain, watch() as calls:
        model(inputs["input_ids"])
    assert "amin" not in plain.names and all(options.key_range is None for options in calls.attention)


@pytest.mark.parametrize("way", ["defaults", "boundaries"])
def test_packing_does_not_wait_for_the_gpu(cuda, way):
    model, _ = pair("qwen3", cuda)
    inputs, _, _ = packed("qwen3", cuda, way)
    expected = model(**inputs).logits
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = model(**inputs).logits
        logits.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(logits, expected)


def with_image(device, length, side):
    ids = torch.randint(3, VOCAB, (1, length), device=device)
    ids[:, 2 : 2 + side * side // 4] = 1
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 1).int(),
        "pixel_values": torch.randn(side * side, 12, device=device).to(working_type(device)),
        "image_grid_thw": torch.tensor([[1, side, side]], device=device),
    }


@pytest.mark.parametrize("length", [63, 64, 65])
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_the_texts_boundaries_do_not_cut_an_image(device, name, length):
    """The image has 64 patches, and lies in the first document."""
    model, inputs = place(qwen_vl(name, "fext"), device), with_image(device, length, 8)
    ends = torch.tensor([0, 30, length], dtype=torch.int32, device=device)
    divided = inputs | {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 35, "max_length_k": 35}
    first = (slice(None), slice(0, 30))
    eager = place(qwen_vl(name, "eager"), device)
    assert_matches(model, eager, divided, first, lambda m: m(**inputs).logits).assert_served()


def windowed_tower(device):
    vision = {"window_size": 16, "fullatt_block_indexes": [1], "intermediate_size": 48}
    eager = place(qwen_vl("qwen2_5_vl", "eager", **vision), device).model.visual
    model = copy.deepcopy(eager)
    flash_ext.patch(model, norms=False, rope=False, mlp=False)
    grids = torch.tensor([[1, 20, 20], [1, 6, 10]], device=device)  # windows of 8 x 8 patches, or fewer
    pixels = torch.randn(460, 12, device=device)
    return model, eager, lambda tower: tower(pixels.to(tower.dtype), grids).last_hidden_state


def test_a_tower_makes_one_call_for_all_its_windows(device):
    model, eager, forward = windowed_tower(device)
    calls = assert_matches(model, eager, forward=forward)
    assert calls.counts["attn_varlen_fwd_train"] == 2 and not calls.attention and not calls.handed_back


def test_windows_are_handed_back_one_by_one(cuda_limits):
    model, eager, forward = windowed_tower("cpu")
    assert torch.equal(forward(model), forward(eager))


def test_a_tower_that_is_switched_back_loops_again():
    model, eager, forward = windowed_tower("cpu")
    model.set_attn_implementation("eager")
    assert torch.equal(forward(model), forward(eager))
