"""Running transformers' continuous batching on tiny models, and judging its tokens by eager attention."""

import dataclasses

import torch
import transformers

from .harness import assert_close, place
from .models import VOCAB

PAGE, NEW_TOKENS = 4, 7
_FIELDS = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCAB, (length,), generator=generator).tolist() for length in lengths]


# With 12 tokens in a step, prompts are cut into chunks, which run beside requests that decode.
PROMPTS = prompts(1, 3, 8, 21, 13, 5)


def settings(page=PAGE, **changes):
    sizes = {"page_size" if "page_size" in _FIELDS else "block_size": page, "num_blocks": 96}
    return transformers.ContinuousBatchingConfig(
        **sizes | {"max_batch_tokens": 12, "return_logprobs": True} | changes
    )


def greedy():
    return transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)


def generate(model, inputs=PROMPTS, persistent=False, **changes):
    results = model.generate_batch(inputs, greedy(), settings(**changes), persistent_manager=persistent)
    # transformers logs an error in its thread, and returns what it has.
    assert [result.error for result in results.values()] == [None] * len(inputs)
    return list(results.values())


def tokens(results):
    return [result.generated_tokens for result in results]


@torch.no_grad()
def assert_greedy(results, eager, device):
    """Each token has the probability that eager attention gives it, and that is the highest."""
    assert all(len(each) == NEW_TOKENS for each in tokens(results))

    def log_probabilities(model):
        texts = [result.prompt_ids + result.generated_tokens[:-1] for result in results]
        logits = [model(torch.tensor([text], device=device)).logits[0, -NEW_TOKENS:] for text in texts]
        return torch.cat(logits).float().log_softmax(-1).cpu()

    yardstick = log_probabilities(place(eager, device))
    exact = log_probabilities(eager.float())
    chosen = torch.tensor(tokens(results)).view(-1, 1)
    actual = torch.tensor([result.logprobs for result in results]).flatten()
    assert_close("chosen tokens", actual, *(x.gather(1, chosen)[:, 0] for x in (exact, yardstick)), factor=3)
    assert_close("best tokens", actual, exact.amax(1), yardstick.amax(1), factor=3)
    if device == "cpu":
        assert torch.equal(chosen[:, 0], exact.argmax(1))
