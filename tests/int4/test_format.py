"""Int4Tensor's stored forms, its agreement with compressed-tensors, and what it refuses."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from support.accuracy import assert_identical

from flash_ext import Int4Tensor, dequantize_int4, empty_int4, int4, quantize_int4

# Written once, by the first release. If a test of these files fails, the code is wrong and not the file.
VERSION_1 = Path(__file__).with_name("format_version_1.safetensors")
VERSION_1_PICKLE = VERSION_1.with_suffix(".pt")


def assert_same(actual, expected):
    assert (actual.shape, actual.group_size) == (expected.shape, expected.group_size)
    assert actual.state_dict().keys() == expected.state_dict().keys()
    for name, part in expected.state_dict().items():
        assert_identical(name, actual.state_dict()[name].cpu(), part.cpu())


@pytest.fixture(params=[(64, True), (None, False)], ids=["symmetric", "affine"])
def quantized(request, device):
    group_size, symmetric = request.param
    return quantize_int4(torch.randn(2, 3, 100, device=device).bfloat16(), group_size, symmetric=symmetric)


def test_moves_between_devices(quantized, device):
    on_host = quantized.to("cpu")
    assert on_host.device.type == "cpu"
    assert_same(on_host.to(device), quantized)
    assert_identical("values", dequantize_int4(on_host), dequantize_int4(quantized).cpu())
    assert dequantize_int4(quantized.to("meta")).shape == quantized.shape


def test_torch_save_and_the_default_safe_load(quantized, tmp_path):
    torch.save({"weight": quantized}, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt")["weight"]
    assert loaded.device == quantized.device
    assert_same(loaded, quantized)
    assert torch.load(tmp_path / "model.pt", map_location="meta")["weight"].device.type == "meta"
    assert_same(copy.deepcopy(quantized), quantized)


def test_safetensors(quantized, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(quantized.state_dict("layer."), tmp_path / "model.safetensors")
    state = safetensors.load_file(tmp_path / "model.safetensors", device=device)
    assert_same(Int4Tensor.from_state_dict(state, "layer."), quantized)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("mode", "group_size"), [("symmetric", 32), ("affine", 64), ("affine_row", None)])
def test_format_version_1_is_pinned(device, dtype, mode, group_size):
    state = pytest.importorskip("safetensors.torch").load_file(VERSION_1, device=device)
    stored = Int4Tensor.from_state_dict(state, f"{dtype}.{mode}.")
    assert (stored.group_size, stored.offset is None) == (group_size, mode == "symmetric")
    if mode != "symmetric":  # The format leaves a symmetric scale to the quantizer.
        assert_same(quantize_int4(state[f"{dtype}.input"], group_size, symmetric=False), stored)
    assert_identical("values", dequantize_int4(stored), state[f"{dtype}.{mode}.values"])


def test_a_pickle_of_version_1_loads():
    saved = torch.load(VERSION_1_PICKLE)
    assert_same(saved["quantized"], quantize_int4(saved["input"], 32, symmetric=False))


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    t = quantize_int4(torch.randn(2, 32))
    with monkeypatch.context() as later_release:
        later_release.setattr(int4, "FORMAT_VERSION", 2)
        state = t.state_dict()
        torch.save(t, tmp_path / "later.pt")
    with pytest.raises(ValueError, match="saved in format version 2"):
        Int4Tensor.from_state_dict(state)
    with pytest.raises(ValueError, match="saved in format version 2"):
        torch.load(tmp_path / "later.pt")


def test_a_lost_offset_is_not_read_as_symmetric():
    state = quantize_int4(torch.randn(2, 32), symmetric=False).state_dict("k.")
    del state["k.offset"]
    with pytest.raises(ValueError, match=r"must have the key 'k\.offset'"):
        Int4Tensor.from_state_dict(state, "k.")


def header(*values):
    return {"format": torch.tensor(values)}


# What replaces part of the state of an affine (2, 100) in groups of 32, whose format is [1, 1, 32, 2, 100].
CONTRADICTIONS = {
    "says_symmetric": (header(1, 0, 32, 2, 100), "format says symmetric, but state has the key 'offset'"),
    "unknown_mode": (header(1, 2, 32, 2, 100), r"affine \(0 or 1\)"),
    "negative_mode": (header(1, -1, 32, 2, 100), r"affine \(0 or 1\)"),
    "unknown_group_size": (header(1, 1, 33, 2, 100), "group_size must be"),
    "other_group_size": (header(1, 1, 64, 2, 100), "scale must have shape"),
    "narrower": (header(1, 1, 32, 2, 97), "rows have 97 codes, but packed holds more"),
    "negative_size": (header(1, 1, 32, -2, 100), "none negative"),
    "no_shape": (header(1, 1, 32), "format must hold"),
    "floats": (header(1, 0.5, 32, 2, 100), "format must be a vector of torch.int64"),
    "matrix": (header([1, 1, 32, 2, 100]), "format must be a vector of torch.int64"),
    "list": ({"format": [1, 1, 32, 2, 100]}, "format must be a tensor, not list"),
    "offset_of_none": ({"offset": None}, "offset must be a tensor, not NoneType"),
}


@pytest.mark.parametrize("contradiction", CONTRADICTIONS)
def test_a_state_that_contradicts_itself_is_refused(device, contradiction):
    changes, message = CONTRADICTIONS[contradiction]
    state = quantize_int4(torch.randn(2, 100, device=device), 32, symmetric=False).state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        Int4Tensor.from_state_dict(state | changes)


def test_a_symmetric_state_is_not_read_as_affine():
    state = quantize_int4(torch.randn(2, 32)).state_dict()
    state["format"][1] = 1
    with pytest.raises(ValueError, match="must have the key 'offset'"):
        Int4Tensor.from_state_dict(state)


@pytest.fixture
def compressed_tensors():
    return pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")


@pytest.mark.parametrize("width", [256, 100])
def test_compressed_tensors_unpacks_our_words(device, compressed_tensors, width):
    x = torch.randn(6, width, device=device).half()
    t = quantize_int4(x, 64)
    steps = compressed_tensors.unpack_from_int32(t.packed, 4, x.shape)
    scale = t.scale.float().repeat_interleave(64, -1)[:, :width]
    assert_identical("steps", steps, (x / scale).round().to(torch.int8))
    assert_identical("repacked words", compressed_tensors.pack_to_int32(steps, 4), t.packed)


@pytest.mark.parametrize("width", [256, 100])
def test_we_unpack_the_words_of_compressed_tensors(device, compressed_tensors, width):
    steps = torch.randint(-8, 8, (6, width), dtype=torch.int8, device=device)
    scale = torch.rand(6, -(-width // 64), device=device).half()
    t = Int4Tensor(compressed_tensors.pack_to_int32(steps, 4), scale, None, steps.shape, 64)
    assert_identical("values", dequantize_int4(t), steps * scale.repeat_interleave(64, -1)[:, :width])


change = dataclasses.replace

# Each call takes x, which is fp32 (2, 128), and t, which is x in affine groups of 32.
MISTAKES = {
    "other_group_size": (
        lambda x, t: change(t, group_size=64),
        ValueError,
        r"scale must have shape \(2, 2\)",
    ),
    "other_shape": (lambda x, t: change(t, shape=(2, 120)), ValueError, r"packed must have shape \(2, 15\)"),
    "packed_type": (lambda x, t: change(t, packed=t.packed.long()), TypeError, "packed must be .*int32"),
    "offset_type": (lambda x, t: change(t, offset=t.offset.half()), TypeError, "offset must have the type"),
    "scale_device": (lambda x, t: change(t, scale=t.scale.to("meta")), ValueError, "scale must be on"),
    "group_size": (lambda x, t: quantize_int4(x, 48), ValueError, "group_size must be 32, 64, 128.* not 48"),
    "group_size_0": (lambda x, t: quantize_int4(x, 0), ValueError, "group_size must be"),
    "x_type": (lambda x, t: quantize_int4(x.int()), TypeError, "type of x must be"),
    "not_quantized": (lambda x, t: dequantize_int4(x), TypeError, "t must be an Int4Tensor, not Tensor"),
    "dtype": (lambda x, t: dequantize_int4(t, torch.int8), TypeError, "dtype must be .* not torch.int8"),
    "to_dtype": (lambda x, t: t.to(torch.float16), TypeError, "device must be a device"),
    "no_shape": (lambda x, t: empty_int4((), dtype=x.dtype, device=x.device), ValueError, "shape must have"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(device, mistake):
    call, error, message = MISTAKES[mistake]
    x = torch.randn(2, 128, device=device)
    with pytest.raises(error, match=message):
        call(x, quantize_int4(x, 32, symmetric=False))
