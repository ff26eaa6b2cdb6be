"""The package layout, and the imports of each command. import-linter checks the layers (pyproject.toml)."""

import ast
import subprocess
import sys
import tomllib
from collections import Counter

import pytest

from support import ROOT

PACKAGES = ("data", "models", "reports", "search")
MODULE_PATHS = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]


def find_duplicates(names):
    return {name for name, count in Counter(names).items() if count > 1}


def test_wheel_lists_every_package():
    declared_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    expected = {".".join(("msa_search", *path.parent.parts)) for path in MODULE_PATHS}
    assert set(declared_packages) == expected | {"msa_search.spaces"}


def test_no_directory_exceeds_14_source_files():
    assert max(Counter(path.parent for path in MODULE_PATHS).values()) <= 14


def test_module_and_class_names_are_unique():
    """The two `api` modules are public, and so is each model's nested `Settings`."""
    trees = [ast.parse((ROOT / path).read_text()) for path in MODULE_PATHS]
    assert find_duplicates(path.stem for path in MODULE_PATHS) == {"__init__", "api"}
    assert not find_duplicates(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))


@pytest.mark.parametrize(
    ("command", "excluded_module"),
    [("--help", "numpy"), ("--version", "numpy"), ("status", "torch"), ("report", "torch")],
)
def test_command_skips_unneeded_imports(tmp_path, command, excluded_module):
    (tmp_path / "ledger.jsonl").write_bytes((ROOT / "tests/fixtures/format-1/run/ledger.jsonl").read_bytes())
    interpreter_command = [sys.executable, "-X", "importtime", "-c", "from msa_search.search.cli import main; main()"]
    arguments = [command] if command.startswith("--") else [command, tmp_path]
    result = subprocess.run(
        [*interpreter_command, *arguments], capture_output=True, text=True, check=True, cwd=tmp_path
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules and not imported_modules & {excluded_module, "ray", "transformers"}
