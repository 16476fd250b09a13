"""Sequences laid out in a cache, and what a call on them must return and leave behind."""

import itertools
import math

import torch
from support.memory import Guarded, poison_free_memory
from torch.nn.functional import pad

from flash_ext import Int4KVCache, attn_kvcache, dequantize_int4, quantize_int4

from .. import formula, harness


def parts(cache):
    """Beside an Int4KVCache, v_cache is None."""
    return cache._stored()[:3] if isinstance(cache, Int4KVCache) else () if cache is None else (cache,)


def mapped(function, cache):
    """The cache with `function` applied to its tensors."""
    return (
        cache._mapped(function)
        if isinstance(cache, Int4KVCache)
        else cache
        if cache is None
        else function(cache)
    )


def as_int4_shows(name, tokens, start, length):
    """One sequence's keys or values, (slots, heads, dim), once `length` of them have been appended."""
    end = max(length - 32, 0) // 64 * 64
    if end <= start + 4:
        return tokens
    real = tokens[torch.arange(end, device=tokens.device).clamp(min=start)]
    axis, group_size = (0, 64) if name == "k" else (2, None)
    rounded = dequantize_int4(quantize_int4(real.movedim(axis, -1), group_size, symmetric=False))
    return torch.cat((tokens[: start + 4], rounded.movedim(-1, axis)[start + 4 :], tokens[end:]))


def assert_same_bytes(name, cache, expected):
    for part, wanted in zip(parts(cache), parts(expected), strict=True):
        differs = part.contiguous().view(torch.uint8) != wanted.contiguous().view(torch.uint8)
        assert not differs.any(), f"{name} is wrong at {differs.any(-1).nonzero()[:8].tolist()}"


def ours(**arguments):
    """A ragged call's results come as a batch of one, as the harness takes them."""
    out, lse = attn_kvcache(**arguments, return_lse=True)
    return {"out": out[None], "lse": lse[None]} if "cu_seqlens_q" in arguments else {"out": out, "lse": lse}


class Case:
    """`tokens` has a key and a value for every slot of every sequence, as (batch, capacity, heads, dim).

    A cache holds those from each sequence's start to its length, and `filler` in all other memory. Pages are
    shuffled, and two belong to no sequence. With `bare`, which is the left side of the call's window or -1,
    the slots that no query sees hold `filler` too, and pages of such slots have ids that are out of range.
    With `int4`, the page size is rounded up to whole blocks, and the CPU fills the cache.
    """

    def __init__(
        self, device, held=(150, 0, 37), *, q_len=1, appended=None, capacity=None, starts=None, heads=(4, 2),
        dims=(64, 64), dtype=None, page_size=None, int4=False, filler=math.nan, bare=None,
    ):  # fmt: skip
        self.device, self.held, self.starts = device, list(held), starts
        self.queries, self.bare = [q_len] * len(held), bare
        self.appended = q_len if appended is None else appended
        if int4 and page_size:
            page_size += -page_size % 64
        self.page_size, self.int4, self.filler = page_size, int4, filler
        self.capacity = max(held, default=0) + self.appended + 5 if capacity is None else capacity
        self.table = None
        if page_size:
            self.capacity += -self.capacity % page_size
            self.pages = len(held) * self.capacity // page_size + 2
            self.table = torch.randperm(self.pages)[2:].view(len(held), self.capacity // page_size).to(device)
        shape = {"batch": len(held), "lengths": (q_len, self.capacity), "heads": heads, "dims": dims}
        self.q, k, v = harness.make_qkv(device, dtype, **shape)
        self.tokens = {"k": k, "v": v}

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    @property
    def ends(self):
        return [held + self.appended for held in self.held]

    @property
    def firsts(self):
        """Each sequence's first slot that is kept."""
        firsts = self.starts or [0] * len(self.held)
        if self.bare is not None:
            reach = math.inf if self.bare < 0 else self.bare
            firsts = [
                max(first, end - queries - reach) if queries else end
                for first, end, queries in zip(firsts, self.ends, self.queries, strict=True)
            ]
        return list(map(min, firsts, self.held))

    def arguments(self):
        """attn_kvcache's, with fresh caches."""
        arguments = {"q": self.q, "cache_seqlens": self.indices(self.held)}
        for name, tokens in self.tokens.items():
            arguments[f"{name}_cache"] = self.cache(name, self.held)
            if self.appended:
                arguments[f"{name}_new"] = self._new(tokens)
        if self.page_size:
            arguments["block_table"] = self._table_given()
        if self.starts:
            arguments["cache_starts"] = self.indices(self.starts)
        return arguments

    def _new(self, tokens):
        slots = self.indices(self.held).long()[:, None] + torch.arange(self.appended, device=self.device)
        return tokens[torch.arange(len(self.held), device=self.device)[:, None], slots]

    def _table_given(self):
        if self.bare is None:
            return self.table.int()
        used = self._used(self.ends).unflatten(1, (self.table.shape[1], self.page_size)).any(2)
        strays = self.indices([-1, self.pages, 2**31 - 1, -(2**31)])
        return self.table.int().where(used, strays[self.table % len(strays)])

    def _used(self, lengths):
        slots = torch.arange(self.capacity, device=self.device)
        return (self.indices(self.firsts)[:, None] <= slots) & (slots < self.indices(lengths)[:, None])

    def cache(self, name, lengths):
        if self.int4:
            return self._int4_cache(lengths).to(self.device) if name == "k" else None
        x = self.tokens[name].masked_fill(~self._used(lengths)[:, :, None, None], self.filler)
        if not self.page_size:
            return x
        pages = x.new_full((self.pages, self.page_size, *x.shape[2:]), self.filler)
        pages[self.table] = x.unflatten(1, (self.table.shape[1], self.page_size))
        return pages

    def _int4_cache(self, lengths):
        """One call appends up to `held`, and another the rest."""
        k, v = (x.to("cpu", copy=True) for x in self.tokens.values())
        batch, _, heads, dim = k.shape
        slots = (self.pages, self.page_size) if self.page_size else (batch, self.capacity)
        cache = Int4KVCache((*slots, heads, dim), dtype=k.dtype, device="cpu", v_dim=v.shape[3], rows=batch)
        if self.filler != 0:
            cache.blocks.fill_(-1)
            cache._exact[..., :dim] = cache._exact[..., dim + -dim % 32 :][..., : v.shape[3]] = self.filler
        starts = torch.tensor(self.starts or [0] * batch, dtype=torch.int64)
        slots, table = torch.arange(self.capacity), self.table.cpu() if self.page_size else None
        stages = torch.tensor([[0] * batch, self.held, list(lengths)], dtype=torch.int64)
        padding = slots < starts.minimum(stages[1])[:, None]
        k[padding] = v[padding] = self.filler
        for begin, end in itertools.pairwise(stages):
            new = (begin[:, None] <= slots) & (slots < end[:, None])
            indices = begin, table, starts.minimum(end), pad((end - begin).cumsum(0), (1, 0)), None
            torch.ops.flash_ext.int4_cache_append(
                *cache._stored(), k[new][None], v[new][None], *indices, None, False
            )
        return cache

    def _shown(self, name):
        if not self.int4:
            return self.tokens[name]
        sequences = zip(self.tokens[name], self.starts or itertools.repeat(0), self.held, strict=False)
        return torch.stack([as_int4_shows(name, *each) for each in sequences])

    def expectations(self, causal=True, num_splits=None, **options):
        """The results of the oracle and of the yardstick, on the values that the cache stands for."""
        k, v = self._shown("k"), self._shown("v")
        return tuple(
            self._written_out(self.q.to(dtype), k.to(dtype), v.to(dtype), causal=causal, **options)
            for dtype in (torch.float64, self.q.dtype)
        )

    def _written_out(self, q, k, v, alibi_slopes=None, **options):
        results, q = [], q if q.dim() == 4 else q[None]
        for sequence, end in enumerate(self.ends):
            keys = slice(self.starts[sequence] if self.starts else 0, end)
            if alibi_slopes is not None:
                wide = torch.promote_types(q.dtype, torch.float32)
                options["alibi_slopes"] = alibi_slopes.to(wide).expand(len(self.held), -1)[sequence]
            own = self.rows_of(q, sequence), k[None, sequence, keys], v[None, sequence, keys]
            results.append(formula.attention(*own, **options))
        return self._joined(*zip(*results, strict=True))

    def rows_of(self, x, sequence):
        """Of a tensor whose first two axes are those of `ours`' out."""
        return x[None, sequence]

    def _joined(self, outs, lses):
        return {"out": torch.cat(outs), "lse": torch.cat(lses)}

    def results_of(self, results, sequence):
        """With the queries on the second axis of both."""
        return {
            "out": self.rows_of(results["out"], sequence),
            "lse": self.rows_of(results["lse"].mT, sequence),
        }

    def run(self, function=ours, **options):
        """Calls between guards and over poisoned memory. Only the appended slots may change."""
        guards = []

        def guard(x):
            guards.append(Guarded(x))
            return guards[-1].tensor

        plain = self.arguments()
        arguments = {name: mapped(guard, x) for name, x in plain.items()}
        poison_free_memory(self.device)
        results = function(**arguments, **options)

        for name in self.tokens:
            cache = arguments[f"{name}_cache"]
            assert_same_bytes(f"{name}_cache", cache, self.cache(name, self.ends))
            for part, before in zip(parts(cache), parts(plain[f"{name}_cache"]), strict=True):
                part.copy_(before)
        for each in guards:
            each.assert_intact()
        assert results["out"].dtype == self.q.dtype and results["lse"].dtype == torch.float32
        assert all(x.is_contiguous() for x in results.values())
        return results

    def check(self, **options):
        results = self.run(**options)
        self.assert_meet_rule(results, **options)
        return results

    def assert_meet_rule(self, results, **options):
        harness.assert_meet_rule(results, *self.expectations(**options))


class RaggedCase(Case):
    """Sequence b has queries[b] queries, and as many new tokens if `appends`.

    `unused` tokens before the first sequence and after the last hold NaN.
    """

    def __init__(self, device, held, queries, *, appends=True, unused=(0, 0), capacity=None, **options):
        self.appends, self.unused = appends, unused
        if capacity is None:
            capacity = max((n + new * appends for n, new in zip(held, queries, strict=True)), default=0) + 5
        super().__init__(device, held, q_len=0, appended=int(appends), capacity=capacity, **options)
        self.queries = list(queries)
        self.q = self._among_unused(
            harness.randn(sum(queries), *self.q.shape[2:], device=device, dtype=self.q.dtype)
        )

    @property
    def offsets(self):
        return list(itertools.accumulate(self.queries, initial=self.unused[0]))

    @property
    def ends(self):
        return [held + queries * self.appends for held, queries in zip(self.held, self.queries, strict=True)]

    def arguments(self):
        return super().arguments() | {"cu_seqlens_q": self.indices(self.offsets)}

    def _new(self, tokens):
        return self._among_unused(tokens[self._used(self.ends) & ~self._used(self.held)])

    def _among_unused(self, x, value=math.nan):
        return pad(x, (0, 0, 0, 0, *self.unused), value=value)

    def rows_of(self, x, sequence):
        begin, end = self.offsets[sequence : sequence + 2]
        return x[:, begin:end]

    def _joined(self, outs, lses):
        out, lse = torch.cat(outs, 1), torch.cat(lses, 2)
        return {"out": self._among_unused(out, 0.0), "lse": pad(lse, self.unused, value=-math.inf)}


def every_option(device, heads=4):
    return {
        "scale": 0.2,
        "window": (40, 0),
        "softcap": 3.0,
        "alibi_slopes": torch.linspace(0.0, 0.3, heads, device=device),
        "sink_logits": torch.linspace(-1.0, 4.0, heads, device=device),
    }


def padded(x):
    """The same values inside a larger tensor, whose rows stay aligned."""
    return pad(x, (0, 8, 1, 0, 0, 3))[:, :-3, 1:, :-8]
