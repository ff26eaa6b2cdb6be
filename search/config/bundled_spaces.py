"""The space files bundled with the package."""

from pathlib import Path

import msa_search.spaces
from msa_search.data.errors import InputError, suggest_name


def list_bundled_spaces() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(msa_search.spaces.__file__).parent.glob("*.yaml"))}


def find_space(path_or_name: str) -> Path:
    """`path_or_name` is a file, or else a bundled space as `NAME`, `NAME.yaml` or `spaces/NAME.yaml`."""
    path, bundled_spaces = Path(path_or_name).expanduser(), list_bundled_spaces()
    if path.is_file():
        return path
    name = path.as_posix().removeprefix("spaces/").removesuffix(".yaml")
    if name not in bundled_spaces:
        remedy = suggest_name(name, bundled_spaces, f"give a YAML file, or one of {', '.join(bundled_spaces)}")
        raise InputError(f"{path_or_name}: no such file or bundled space; {remedy}")
    return bundled_spaces[name]
