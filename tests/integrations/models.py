"""Tiny random models of real architectures, and their inputs."""

import copy

import tokenizers
import torch
import transformers

from tools.sweep import transformers_cases

VOCAB, LENGTH, WINDOW = 96, 14, 5

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,  # The default leaves attention almost uniform, which hides errors.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_COMMON, "num_key_value_heads": 2, "head_dim": 64}
_MIXED = {**_GROUPED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 32},
    # Every expert is chosen, so that rounding cannot change a token's route.
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_COMMON,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 48,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    "bert": {**_COMMON, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "bart": {
        "vocab_size": VOCAB,
        "d_model": 64,
        "init_std": 0.1,
        "dropout": 0.0,
        "forced_eos_token_id": None,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    },
    "t5": {
        "vocab_size": VOCAB,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
}
ALL = tuple(_SETTINGS)
SEQ2SEQ = ("bart", "t5")
DECODERS = tuple(name for name in ALL if name not in ("bert", *SEQ2SEQ))

_SETTINGS |= {
    "modernbert": {**_COMMON, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "llama4_text": {
        **_GROUPED,
        "attention_chunk_size": WINDOW,
        "moe_layers": [],
        "intermediate_size_mlp": 48,
    },
    "doge": {**_COMMON, "num_key_value_heads": 2},
    "phi3": _COMMON,
    "cohere": _COMMON,
    "bloom": {"vocab_size": VOCAB, "hidden_size": 32, "n_layer": 1, "n_head": 2},
}


def build(name, backend="eager", **changes):
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(_SETTINGS[name] | changes))
    kind = "Seq2SeqLM" if name in SEQ2SEQ else "MaskedLM" if "bert" in name else "CausalLM"
    extra = {"experts_implementation": "eager"} if name == "gpt_oss" else {}  # The default has no fp64.
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config, attn_implementation=backend, **extra
    )
    return vary_constants(model).eval()


def shrunk(name, device="cpu"):
    """Any architecture and inputs for it, as the sweep makes them: on its default backend, in fp32."""
    case = transformers_cases.build(name)
    return case.model.to(device), {key: value.to(device) for key, value in case.inputs.items()}


def qwen_vl(name, backend, **vision):
    """Its images have patches of 2 x 2 pixels, and four patches make one token."""
    text = _GROUPED | {
        "hidden_size": 256,
        "rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]},
    }
    widths = (
        {"embed_dim": 64, "hidden_size": 256}
        if name == "qwen2_vl"
        else {"hidden_size": 64, "out_hidden_size": 256}
    )
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, **widths, **vision}
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=vision | {"initializer_range": 0.1}, image_token_id=1
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=backend).eval()


@torch.no_grad()
def vary_constants(model):
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and sinks start as constants.
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tokenizer():
    """Its words are the numbers."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )


def batch(name, device, padding=None):
    """Returns the inputs, and which positions of the logits belong to real tokens."""
    ids = torch.randint(3, VOCAB, (3, LENGTH), generator=torch.Generator().manual_seed(1)).to(device)
    real = torch.ones_like(ids)
    hidden = {"left": slice(0, 4), "right": slice(-4, None), "holes": slice(3, 7)}
    if padding in hidden:
        real[1, hidden[padding]] = 0
    inputs = {"input_ids": ids} if padding is None else {"input_ids": ids, "attention_mask": real}
    if name in SEQ2SEQ:
        inputs["decoder_input_ids"] = ids[:, :9].flip(1)
        real = torch.ones_like(inputs["decoder_input_ids"])
    return inputs, real.bool()
