"""Loads a pickle with an allowlist of globals, so that it cannot execute code."""

import codecs
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core import multiarray, numeric

from msa_search.data.errors import InputError

# NumPy's pickles only pass ndarray as an argument. Calling it could wrap raw pointers, so this is a sentinel.
_ARRAY_CLASS = object()


def _create_empty_array(_class: object, _shape: object, _type_code: object) -> np.ndarray:
    return np.empty(0, dtype=np.int8)  # the state that follows in the pickle sets shape, type and data


_ALLOWED_GLOBALS: dict[tuple[str, str], object] = {
    ("numpy", "ndarray"): _ARRAY_CLASS,
    ("numpy", "dtype"): np.dtype,
    ("numpy._core.multiarray", "_reconstruct"): _create_empty_array,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,
    ("numpy._core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
    ("_codecs", "encode"): codecs.encode,
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): defaultdict,
    **{
        (module, builtin_type.__name__): builtin_type
        for module in ("builtins", "__builtin__")
        for builtin_type in (dict, list, set, frozenset, tuple, bytes, bytearray, int, float, str)
    },
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        try:
            return _ALLOWED_GLOBALS[module.replace("numpy.core.", "numpy._core."), name]
        except KeyError:
            raise InputError(
                f"it references {module}.{name}, and only NumPy arrays and built-in types are allowed, since a "
                "pickle can run code; if you trust the file, load it yourself and save it with those types"
            ) from None


def load_pickle_safely(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _RestrictedUnpickler(file, encoding="latin1").load()
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except MemoryError:
            raise InputError(
                f"{path}: there is not enough memory to open it, or it is corrupt; run `msa-search prepare` "
                f"once on a machine with {path.stat().st_size * 1.2 / 1e9:.1f} GB free"
            ) from None
        except Exception as error:  # corrupt bytes can raise almost any exception type
            raise InputError(
                f"{path}: truncated or not a pickle ({path.stat().st_size:,} bytes; {error}); download or copy it again"
            ) from None
