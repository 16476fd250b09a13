"""explain: what attn_fwd would run, from the planner that the ops themselves use."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._ops.attention import Options
from .._ops.library import (
    BLACKWELL_ARCHS,
    BuildInfo,
    build_info,
    cuda_library_loaded,
    host_module,
    raise_no_cuda_kernels,
)
from . import cuda_support
from .checks import Sizes
from .dense import attn_fwd, validate


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel. Its CTAs share the work items, each a block of queries or keys."""

    makes: str  # "out", or the gradients: "dq", "dk, dv"
    tile_queries: int
    tile_keys: int
    work_items: int
    ctas: int
    heads: int = 1  # that share a tile
    splits: int = 1  # of what each block streams

    def __str__(self) -> str:
        heads = f" of {self.heads} heads" if self.heads > 1 else ""
        splits = f" in {self.splits} splits" if self.splits > 1 else ""
        return (
            f"{self.makes}: tiles of {self.tile_queries} queries{heads} x {self.tile_keys} keys, "
            f"{self.work_items} work items{splits} on {self.ctas} CTAs"
        )


@dataclass(frozen=True)
class Explanation:
    """Either `kernel` and its launches, or the `reason` why no kernel runs."""

    kernel: str | None = None
    reason: str | None = None
    tier: str | None = None  # "plain", "general" or "short"
    forward: Launch | None = None
    backward: tuple[Launch, ...] = ()
    backward_workspace_bytes: int = 0
    decode: Launch | None = None  # takes forward's place in a call without gradients
    backward_chunks: int = 1  # for each of which its launches are made again
    precision: str | None = None  # "8bit" or "16bit"

    def __str__(self) -> str:
        if self.kernel is None:
            return f"no kernel: {self.reason}"
        lines = [f"kernel {self.kernel}, {self.tier} tier, {self.precision}", f"forward  {self.forward}"]
        lines += [f"or, without gradients, decode {self.decode}"] if self.decode else []
        lines += [f"backward {launch}" for launch in self.backward]
        lines += [f"those for each of {self.backward_chunks} chunks"] if self.backward_chunks > 1 else []
        lines += [f"backward workspace: {self.backward_workspace_bytes:,} bytes"] if self.backward else []
        return "\n  ".join(lines)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """The kernel and tiles that attn_fwd(q, k, v, **options) would use, or why there is none.

    Attention is not run. A wrong argument raises as it does in attn_fwd.
    """
    call = inspect.signature(attn_fwd).bind(q, k, v, **options)
    call.apply_defaults()
    q, _, _, checked, size = validate(**call.arguments)
    if not q.is_cuda:
        return Explanation(reason=f"tensors on {q.device} take the PyTorch reference")
    deterministic = call.arguments["deterministic"]
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return explain_on_device(q.device, q.dtype, size, checked, deterministic)


def explain_on_device(
    device: torch.device, dtype: torch.dtype, size: Sizes, options: Options, deterministic: bool = False
) -> Explanation:
    """As explain, for this build and one of this machine's GPUs."""
    try:
        if not cuda_library_loaded:
            raise_no_cuda_kernels()
    except RuntimeError as error:
        return Explanation(reason=str(error))
    return explain_on(describe_gpu(device), build_info(), dtype, size, options, deterministic)


def explain_on(
    gpu: Any, built: BuildInfo, dtype: torch.dtype, size: Sizes, options: Options, deterministic: bool = False
) -> Explanation:
    """As explain, for a GPU and a build that are only described."""
    if 0 in size:
        return Explanation(reason="a size is 0, so there is nothing to compute")

    general = options.needs_general_tier
    host = host_module()
    describe = functools.partial(
        host.Problem,
        dtype=cuda_support.DTYPE_NAMES[dtype],
        batch=size.batch,
        heads_q=size.heads,
        heads_kv=size.kv_heads,
        seqlen_q=size.q_len,
        seqlen_k=size.k_len,
        head_dim_qk=cuda_support.padded(size.head_dim),
        head_dim_v=cuda_support.padded(size.v_dim),
        window_left=options.window_left,
        window_right=options.window_right,
        general=general,
        deterministic=deterministic,
        has_key_range=options.key_range is not None,
        mask_axes=None if options.mask is None else _varying_axes(options.mask),
        has_dropout=options.dropout_p > 0,
        has_softcap=options.softcap > 0,
        only_softcap=general and not options._replace(softcap=0.0).needs_general_tier,
        bias_axes=None if options.bias is None else _whole_axes(options.bias, size),
        trains_bias=options.bias is not None and options.bias.requires_grad,
        block_size=options.block_size,
        block_axes=[False] * 4 if options.block_mask is None else _varying_axes(options.block_mask),
        eight_bits=options.eight_bits,
    )
    try:
        kernel = host.choose_kernel(describe(), gpu)
    except RuntimeError as error:
        return Explanation(reason=str(error))
    has_mask = options.mask is not None or options.block_mask is not None
    may_decode = not has_mask and options.bias is None and options.dropout_p == 0
    without_gradients = host.plan_forward(describe(may_decode=may_decode), gpu, kernel)
    if without_gradients.eight_bits:
        kernel = host.eight_bit_kernel(kernel)
    if not (
        kernel.arch in built.families and kernel.dtype in built.dtypes and kernel.head_dims in built.head_dims
    ):
        generation = gpu.capability // 10 * 10
        arch = generation if generation in BLACKWELL_ARCHS and kernel.arch == 80 else kernel.arch
        return Explanation(
            reason=f"{kernel.name} was left out of this build. With FLASH_EXT_HEAD_DIMS and FLASH_EXT_DTYPES "
            f"unset, run this in the repository: FLASH_EXT_ARCHS={arch} pip install ."
        )

    if without_gradients.eight_bits:
        return Explanation(
            kernel.name, None, "plain", _launch("out", without_gradients.launch), precision="8bit"
        )

    problem = describe(eight_bits=0)
    forward, backward = host.plan_forward(problem, gpu, kernel), host.plan_backward(problem, gpu, kernel)
    if forward.short.ctas:
        heads = size.batch * size.heads, size.batch * size.kv_heads
        launches = [
            Launch(makes, plan.length, plan.length, items, plan.ctas)
            for makes, plan, items in zip(
                ("out", "dq, dk, dv"), (forward.short, backward.short), heads, strict=True
            )
        ]
        return Explanation(
            kernel.name,
            None,
            "short",
            launches[0],
            (launches[1],),
            backward.workspace_bytes,
            precision="16bit",
        )

    few = without_gradients.decode
    decode = Launch("out", few.tile_rows, few.tile_cols, few.ctas, few.ctas) if few.ctas else None
    first_chunk = backward.launches[:2] if "stored_scores" in backward.parts else backward.launches
    needs_general_before_hopper = has_mask or kernel.head_dims[0] > 256
    return Explanation(
        kernel=kernel.name,
        tier="general" if general or (needs_general_before_hopper and kernel.arch != 90) else "plain",
        forward=_launch("out", forward.launch),
        backward=tuple(_launch(plan.gradients, plan) for plan in first_chunk),
        backward_chunks=len(backward.launches) // len(first_chunk),
        backward_workspace_bytes=backward.workspace_bytes,
        decode=decode,
        precision="16bit",
    )


def _varying_axes(x: Tensor) -> list[bool]:
    return [size > 1 and stride != 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _whole_axes(x: Tensor, size: Sizes) -> list[bool]:
    return [
        own == whole
        for own, whole in zip(x.shape, (size.batch, size.heads, size.q_len, size.k_len), strict=True)
    ]


def _launch(makes: str, plan: Any) -> Launch:
    rows_are_queries = makes in ("out", "dq")
    queries, keys = (plan.tile_rows, plan.tile_cols) if rows_are_queries else (plan.tile_cols, plan.tile_rows)
    return Launch(makes, queries, keys, len(plan.order), plan.ctas, plan.heads_per_block, plan.order.splits)


def describe_gpu(device: torch.device) -> Any:
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack some fields.
    return host_module().Device(
        capability=gpu.major * 10 + gpu.minor,
        sm_count=gpu.multi_processor_count,
        smem_per_block=gpu.shared_memory_per_block_optin,
        l2_bytes=gpu.L2_cache_size,
    )
