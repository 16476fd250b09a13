"""Makes the manager of continuous batching for a model on our backend."""

import copy
import weakref
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import initialization

from ...._unserved.handing_back import warn_once
from ..adoption import configs_of, is_ours, set_name
from ..facts import facts_of
from . import storage
from .rehearsal import Findings, rehearse
from .stand_in import StandIn

_KEPT = "_cached_continuous_batching_manager"  # the model's attribute for a persistent manager


def init_continuous_batching(
    model: PreTrainedModel,
    generation_config: GenerationConfig | None = None,
    continuous_batching_config: ContinuousBatchingConfig | None = None,
    workload_hints: Any = None,
) -> Any:
    arguments = generation_config, continuous_batching_config, workload_hints
    if not is_ours(model.config.get_text_config()._attn_implementation):
        drop_kept_manager(model)
        return _on_previous_backend(model, arguments)
    if (kept := getattr(model, _KEPT, None)) is None:
        findings = rehearse(model.eval())
    elif isinstance(kept.model, StandIn):
        return _make_manager(model, kept.model, *arguments)
    else:
        findings = Findings("its persistent manager was made for another backend")
    if findings.why_unserved:
        warn_once("continuous batching", findings.why_unserved)
        return _on_previous_backend(model, arguments)
    return _on_our_backend(model, findings, *arguments)


def _on_our_backend(
    model: PreTrainedModel,
    findings: Findings,
    generation_config: GenerationConfig | None,
    given: ContinuousBatchingConfig | None,
    workload_hints: Any,
) -> Any:
    given = (
        given
        or getattr(generation_config or model.generation_config, "continuous_batching_config", None)
        or ContinuousBatchingConfig()
    )
    settings = copy.copy(given)
    if given.use_cuda_graph is None and not findings.fits_cuda_graph:
        settings.use_cuda_graph = False
    # transformers grants these two only to a FlashAttention that it can import, and warns otherwise.
    withheld = copy.copy(settings)
    withheld.max_blocks_per_request, withheld.decode_compile_config = 0, None
    stand_in = StandIn(model, findings.editing_layers)
    manager = _make_manager(model, stand_in, generation_config, withheld, workload_hints)
    _start_from_settled_memory(manager)
    resolved = manager.continuous_batching_config
    if settings.decode_compile_config is not None:
        resolved.decode_compile_config = settings.decode_compile_config
        resolved.use_cuda_graph = settings.use_cuda_graph  # Its default depends on the mode of compiling.
        pads = bool(settings.q_padding_interval_size or settings.kv_padding_interval_size)
        initialization.decide_use_cuda_graphs(resolved, is_attn_mask_needed=False, cuda_graph_requested=pads)
    if not (findings.editing_layers or _has_sliding_layers(stand_in.config.get_text_config())):
        initialization.resolve_using_hints(settings, workload_hints)
        initialization.resolve_without_hints(settings)
        resolved.max_blocks_per_request = settings.max_blocks_per_request
    return manager


def _start_from_settled_memory(manager: Any) -> None:
    """Extends the method that makes or resets the cache and the inputs. transformers 5.27 renamed it."""
    name = "_get_batch_processor" if hasattr(manager, "_get_batch_processor") else "_create_batch_processor"
    create, owner = getattr(type(manager), name), weakref.proxy(manager)

    def create_and_settle() -> Any:
        existing = getattr(owner, "batch_processor", None)
        processor = create(owner)
        # The warm-up attends to pages that nothing has written, and sampling from NaN ends the CUDA context.
        if processor is not existing:
            storage.clear(processor.cache)
            _make_steps_wait_for_inputs(processor.inputs_and_outputs)
        # Steps have streams of their own. On a busy GPU, the reset of their inputs could erase the first one.
        if owner.model.device.type == "cuda":
            torch.cuda.synchronize(owner.model.device)
        return processor

    setattr(manager, name, create_and_settle)


def _make_steps_wait_for_inputs(buffers: Any) -> None:
    """transformers writes a step's inputs in one stream, and runs the step in another without waiting."""
    if buffers.compute_stream is None:
        return
    begin_step, owner = type(buffers).get_cb_kwargs, weakref.proxy(buffers)

    def wait_and_begin() -> Any:
        owner.compute_stream.wait_stream(torch.cuda.current_stream(owner.compute_stream.device))
        return begin_step(owner)

    buffers.get_cb_kwargs = wait_and_begin


def _has_sliding_layers(config: PreTrainedConfig) -> bool:
    """As the paged cache decides it, which has no block table for them."""
    if (kinds := getattr(config, "layer_types", None)) is not None:
        return "sliding_attention" in kinds
    return getattr(config, "sliding_window", None) is not None


def drop_kept_manager(model: PreTrainedModel | None) -> None:
    """One of ours makes no masks, so it cannot serve the backend that follows."""
    if isinstance(getattr(getattr(model, _KEPT, None), "model", None), StandIn):
        model.destroy_cached_continuous_batching_manager()  # type: ignore[operator, union-attr]


def _on_previous_backend(model: PreTrainedModel, arguments: tuple[Any, ...]) -> Any:
    """It serves until the manager stops."""
    switched = [
        (config, facts)
        for module in model.modules()
        if (facts := facts_of(module))
        for config in configs_of(module).values()
        if is_ours(config._attn_implementation)
    ]
    for config, facts in switched:
        set_name(config, facts.previous)
    try:
        manager = _make_manager(model, model, *arguments)
    except BaseException:
        for config, facts in switched:
            set_name(config, facts.name)
        raise
    if switched:
        manager._original_attn_impl = switched[0][1].name
    return manager


def _make_manager(model: PreTrainedModel, shown: PreTrainedModel | StandIn, *arguments: Any) -> Any:
    return type(model).init_continuous_batching(shown, *arguments)  # type: ignore[attr-defined]
