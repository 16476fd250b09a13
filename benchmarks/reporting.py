"""What every report needs: the machine it ran on, a table, and a place to be saved."""

import importlib.metadata
import json
import platform
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

OPTIONAL_PACKAGES = (
    "flash_ext",
    "fa3_fwd",
    "flash_attn_3",
    "flash_attn_4",
    "liger_kernel",
    "transformers",
    "diffusers",
)


def machine_facts(device: str) -> dict[str, str]:
    """The card and the versions that a figure depends on."""
    import torch  # late, because building tiles needs none

    facts = {"device": "CPU", "Python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.device(device).type == "cuda":
        facts["device"] = torch.cuda.get_device_name(device)
        if version := torch.backends.cudnn.version():
            facts["cuDNN"] = f"{version // 10000}.{version // 100 % 100}.{version % 100}"
    for package in OPTIONAL_PACKAGES:
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return facts


def describe_machine(facts: Mapping[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in facts.items())


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table that also lines up in a terminal. Columns after the first `text_columns` hold numbers."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if i < text_columns else ":") for i, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = [
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(cells)
        ]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def new_result_path(requested: Path | None, name: str, beside: str = ".json") -> Path:
    """Where a run saves its JSON. Neither it nor a file with the suffix `beside` may exist."""
    path = requested or Path("results") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    if path.suffix != ".json":
        raise SystemExit(f"--out must name a .json file, got {path}")
    for taken in filter(Path.exists, (path, path.with_suffix(beside))):
        raise SystemExit(f"{taken} already exists; remove it or choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so a run that is killed keeps what it last saved."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(content, indent=1) + "\n")
    partial.replace(path)
