"""Run every example in the README, the docs and the docstrings, and compare its output with the documented output.

A ``text`` block right after a ``python`` block is what that block prints. ``python tests/test_docs.py [PAGE ...]``
regenerates those blocks.
"""

import doctest
import inspect
import io
import pkgutil
import re
import shlex
import sys
from contextlib import chdir, redirect_stdout
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import mmlppl
from mmlppl.presentation.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(?P<code>.*?)```(?:\s*```text\n(?P<expected>.*?)```)?", re.DOTALL)
NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
INTERNALLY_CONSTRUCTED_TYPES = (
    mmlppl.Fit,
    mmlppl.Prediction,
    mmlppl.Comparison,
    mmlppl.Evidence,
    mmlppl.Check,
    Exception,
)
FITTED_FIELDS = {"learnt", "outputs", "output", "outcomes"}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    """Return each example with documented output, and its actual output. A page's examples share one namespace."""
    namespace, outputs = {"__name__": "__main__"}, []
    with TemporaryDirectory() as directory, chdir(directory), pd.option_context("display.width", 120):
        for example in EXAMPLE.finditer(page.read_text()):
            with redirect_stdout(io.StringIO()) as stream, pd.option_context("display.max_columns", 20):
                exec(compile(example["code"], page.name, "exec"), namespace)
            if example["expected"] is not None:
                outputs.append((example, "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())))
    return outputs


def regenerate_outputs(page):
    text = page.read_text()
    for example, actual in reversed(run_examples(page)):
        if not outputs_match(example["expected"], actual):
            text = text[: example.start("expected")] + actual + text[example.end("expected") :]
    page.write_text(text)


def outputs_match(expected, actual):
    """Return whether the words are equal, ignoring whitespace, and the numbers are close."""
    expected_parts, actual_parts = NUMBER.split(expected), NUMBER.split(actual)
    if [text.split() for text in expected_parts[::2]] != [text.split() for text in actual_parts[::2]]:
        return False
    return all(map(numbers_match, expected_parts[1::2], actual_parts[1::2], strict=True))


def numbers_match(expected, actual):
    """Allow 1%, or one unit in the last decimal place, because rounding differs between processors."""
    first, second = (Decimal(text.replace(",", "")) for text in (expected, actual))
    resolution = Decimal(10) ** min(first.as_tuple().exponent, second.as_tuple().exponent)
    return abs(first - second) <= max(abs(first) / 100, resolution if resolution < 1 else 0)


def iter_doctest_modules():
    for module in pkgutil.walk_packages(mmlppl.__path__, "mmlppl."):
        source = module.module_finder.find_spec(module.name).origin
        if ">>> " in Path(source).read_text():
            yield module.name


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_match_documented_output(page):
    for example, actual in run_examples(page):
        if not outputs_match(example["expected"], actual):
            assert example["expected"] == actual, f"Run `python tests/test_docs.py {page.relative_to(ROOT)}`."


@pytest.mark.parametrize(
    ("actual", "is_match"),
    [
        ("mean  2.51 on 40 rows", True),
        ("mean 2.6 on 40 rows", False),
        ("mean -2.50 on 40 rows", False),
        ("mean 2.50 on 41 rows", False),
        ("median 2.50 on 40 rows", False),
        ("mean 2.50 on 40 rows 1", False),
        ("", False),
    ],
)
def test_changed_output_is_detected(actual, is_match):
    assert outputs_match("mean 2.50 on 40 rows", actual) == is_match


def test_regeneration_inserts_output(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 2\n```\nThen:\n```python\nprint(x)\n```\n\n```text\n```\nDone.\n")
    regenerate_outputs(page)
    assert page.read_text().endswith("print(x)\n```\n\n```text\n2\n```\nDone.\n")


@pytest.mark.parametrize("name", list(iter_doctest_modules()))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, flags = {"mp": mmlppl, "np": np, "pd": pd}, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(import_module(name), extraglobs=namespace, optionflags=flags, verbose=False)
    assert result.attempted and not result.failed


def test_commands_run(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    data.to_csv("new.csv", index=False)
    lines = [line for page in PAGES for block in find_code_blocks(page, "sh") for line in block.splitlines()]
    statuses = {line: main(shlex.split(line, comments=True)[1:]) for line in lines if line.startswith("mmlppl ")}
    assert set(statuses.values()) == {0}, statuses


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if "://" not in target and not (page.parent / target).exists()] == []


def test_reference_lists_all_public_names():
    listed = re.findall(r"^::: \S+\.(\w+)$", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    assert [name for name in dir(mmlppl) if not name.startswith("_") and name not in listed] == []


def iter_public_objects():
    """Yield each entry of the API reference, and each method that it lists under a class."""
    page = (ROOT / "docs" / "reference.md").read_text()
    for path, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page, re.MULTILINE):
        yield pytest.param(owner := pkgutil.resolve_name(path), id=path)
        for listed in re.findall(r"members: \[(.*)\]", options):
            for name in listed.split(", "):
                if inspect.isfunction(member := getattr(owner, name, None)) or inspect.ismethod(member):
                    yield pytest.param(member, id=f"{path}.{name}")


def parse_documented_parameters(docstring):
    section = re.search(r"^Parameters\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.DOTALL | re.MULTILINE)
    entries = re.findall(r"^[\w*][\w*, ]*", section[1] if section else "", re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(entries)))


@pytest.mark.parametrize("public", list(iter_public_objects()))
def test_a_public_docstring_has_parameters_returns_and_an_example(public):
    docstring = inspect.cleandoc(public.__doc__ or "")
    assert "Examples\n--------\n>>> " in docstring
    if inspect.isroutine(public):
        signature = inspect.signature(public)
        assert set(signature.parameters) - {"self"} <= parse_documented_parameters(docstring)
        assert signature.return_annotation is None or "Returns\n-------\n" in docstring
    elif inspect.isclass(public) and not issubclass(public, INTERNALLY_CONSTRUCTED_TYPES):
        arguments = set(inspect.signature(public).parameters) - FITTED_FIELDS
        inherited = (parse_documented_parameters(inspect.getdoc(base) or "") for base in public.__mro__)
        assert arguments <= set().union(*inherited)


if __name__ == "__main__":
    for path in [Path(argument).resolve() for argument in sys.argv[1:]] or PAGES:
        regenerate_outputs(path)
