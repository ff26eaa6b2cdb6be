"""Finds and reads the source files of a custom model without executing them."""

import ast
import importlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path, PurePosixPath
from types import ModuleType

from msa_search.data.errors import InputError
from msa_search.data.filesystem import compute_digest, write_text

_imported_sources: dict[str, tuple[Path, str]] = {}  # the root and digest of each module at its last import


@dataclass(frozen=True)
class ModelSource:
    """A module, and the modules under `root` that it imports."""

    module: str
    root: Path  # the `sys.path` entry
    files: Mapping[str, str]  # source text, by path relative to `root`

    @property
    def fingerprints(self) -> dict[str, str]:
        return {path: compute_digest(text) for path, text in self.files.items()}

    @property
    def digest(self) -> str:
        return compute_digest(*sorted(self.fingerprints.items()))

    def is_unchanged_on_disk(self) -> bool:
        return all(
            (self.root / path).is_file() and _read_source(self.root / path) == text for path, text in self.files.items()
        )

    def write(self, directory: Path) -> None:
        for path, text in self.files.items():
            write_text(directory / path, text)

    def load(self) -> ModuleType:
        """Import the module again if its source has changed, as it can between two searches in a notebook."""
        if _imported_sources.get(self.module) != (self.root, self.digest):
            for path in self.files:
                for name in _iter_module_and_parents(_to_module_name(path)):
                    sys.modules.pop(name, None)
            if str(self.root) not in sys.path:
                sys.path.insert(0, str(self.root))
            importlib.invalidate_caches()
        module = importlib.import_module(self.module)
        _imported_sources[self.module] = self.root, self.digest
        return module


def find_source(module: str) -> ModelSource:
    """Look for `module` in the working directory, and then among the installed packages."""
    root, package = Path.cwd(), module.partition(".")[0]
    is_installed = _find_module_file(module, root) is None
    if is_installed and package != "__main__" and (spec := find_spec(package)):
        root = Path(next(iter(spec.submodule_search_locations or [spec.origin or "."]))).parent
    if _find_module_file(module, root) is None:
        raise InputError(
            f"there is no {module.replace('.', '/')}.py in {Path.cwd()} or among the installed packages; put the "
            "class in such a file, and run msa-search from the directory that contains it"
        )
    files: dict[str, str] = {}
    pending_modules = list(_iter_module_and_parents(module))
    while pending_modules:
        name = pending_modules.pop()
        path = _find_module_file(name, root)
        if path and path not in files and not (is_installed and name.partition(".")[0] != package):
            try:
                files[path] = _read_source(root / path)
                pending_modules += _iter_imports(path, files[path])
            except (OSError, SyntaxError, ValueError, ImportError) as error:
                raise InputError(f"{root / path} cannot be read as Python ({error}); fix the file") from None
    return ModelSource(module, root, dict(sorted(files.items())))


def _read_source(path: Path) -> str:
    return decode_source(path.read_bytes())


def _find_module_file(module: str, root: Path) -> str | None:
    stem = module.replace(".", "/")
    return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if (root / path).is_file()), None)


def _to_module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _iter_module_and_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _iter_imports(path: str, text: str) -> Iterator[str]:
    """Every name in an import statement that could be a module."""
    for node in ast.walk(ast.parse(text, path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = resolve_name("." * node.level + (node.module or ""), ".".join(PurePosixPath(path).parts[:-1]))
            for alias in node.names:
                yield from _iter_module_and_parents(f"{prefix}.{alias.name}".lstrip("."))
