"""Reads the Python blocks of a Markdown page, and runs them."""

import ast
import re
import textwrap

import flash_ext
from tests.interface.describe import signature

BIG, SHRINK = 1024, 16


def samples_of(page):
    """Each is padded with empty lines, so that a traceback shows the page's own line."""
    text = page.read_text()
    blocks = re.finditer(r"^ *```(?:python|py)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in blocks]


def run(sample, page, namespace, device="cpu"):
    """A block that lists signatures is no program, so it is compared with the functions."""
    try:
        tree = ast.parse(sample, page)
    except SyntaxError:
        if not re.search(r"^\w+\(.*\*,", sample, re.MULTILINE):
            raise
        for line in sample.strip().splitlines():
            _check_signature(line.partition("#")[0].strip())
        return
    if device == "cpu":
        _fit_to_cpu(tree)
    exec(compile(tree, page, "exec"), namespace)


def _fit_to_cpu(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value == "cuda":
            node.value = "cpu"
        elif isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= BIG:
            node.value //= SHRINK


def _check_signature(line):
    name, defined = line.partition("(")[0], {}
    exec(f"def {line}: ...", defined)
    actual = signature(getattr(flash_ext, name))
    assert signature(defined[name]) == actual, f"the manual has {line}, and the package {name}{actual}"
