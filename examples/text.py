"""Real text that needs no download."""

from pathlib import Path

TEXT_HELP = "a UTF-8 file; default: the Python language reference that comes with Python"


def load_text(path: Path | None) -> str:
    """The file, or else the language reference (copyright Python Software Foundation, PSF licence)."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read --text {path}: {error}") from error


def describe_text(path: Path | None) -> str:
    return path.name if path else "the Python language reference"
