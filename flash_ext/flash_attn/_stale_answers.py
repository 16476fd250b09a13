"""transformers and diffusers ask once whether flash_attn is there, and have no public way to ask again.

For a library that was imported before `install`, this sets what its import would have set afterwards.
"""

import sys
from importlib import import_module, metadata
from types import ModuleType


def refresh(package: ModuleType) -> None:
    if checks := sys.modules.get("transformers.utils.import_utils"):
        _forget_cached_answers(checks)
        if hasattr(checks, "PACKAGE_DISTRIBUTION_MAPPING"):
            checks.PACKAGE_DISTRIBUTION_MAPPING["flash_attn"] = metadata.packages_distributions()[
                "flash_attn"
            ]
        _complete_transformers_models()
    if checks := sys.modules.get("diffusers.utils.import_utils"):
        _forget_cached_answers(checks)
        vars(checks).update(_flash_attn_available=True, _flash_attn_version=package.__version__)
    if dispatcher := sys.modules.get("diffusers.models.attention_dispatch"):
        ours = {
            name: value for name, value in vars(package.flash_attn_interface).items() if "flash_attn" in name
        }
        vars(dispatcher).update({name: ours[name] for name in ours if name in vars(dispatcher)})
        vars(dispatcher)["_CAN_USE_FLASH_ATTN"] = True


def _forget_cached_answers(checks: ModuleType) -> None:
    for name, function in vars(checks).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()


def _complete_transformers_models() -> None:
    """A few models, such as GPT-Neo and Bark, import these helpers only if flash_attn is there."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and "is_flash_attn_available" in vars(module):
            helpers = import_module("transformers.integrations.flash_attention")
            for helper in ("_flash_attention_forward", "get_target_dtype"):
                vars(module).setdefault(helper, getattr(helpers, helper))
