"""The models that a space file can name: built-in models, and custom ones as `package.module:Class`."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from msa_search.data.errors import InputError, suggest_name
from msa_search.data.filesystem import LEDGER_FILE_NAME
from msa_search.models.base import Model
from msa_search.models.custom.importer import ModelSource, find_source
from msa_search.models.custom.validation import validate_model_class
from msa_search.models.misa.misa_gmc import Misa, MisaGmc
from msa_search.models.vg_tpt.vg_tpt_model import VgTpt

MODELS: dict[str, type[Model]] = {"misa_gmc": MisaGmc, "misa": Misa, "vg_tpt": VgTpt}


@dataclass(frozen=True)
class ModelRef:
    """A picklable reference to a model, which can be sent to a worker."""

    name: str
    source: ModelSource | None = None  # None for a built-in model

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.source.fingerprints if self.source else {}

    @property
    def directories(self) -> set[Path]:
        """Every ancestor directory of the model's source files."""
        source = self.source
        if not source:
            return set()
        return {directory for path in source.files for directory in (source.root.resolve() / path).parents}

    def load(self) -> type[Model]:
        if self.source is None:
            return MODELS[self.name]
        try:
            module = self.source.load()
        except (Exception, SystemExit) as error:  # a user's module can raise anything, or parse `sys.argv` and exit
            raise InputError(f"{self.name} cannot be imported: {self.format_user_error(error)}") from error
        name = self.name.partition(":")[2]
        if not hasattr(module, name):
            classes = [key for key, value in vars(module).items() if isinstance(value, type)]
            raise InputError(f"{module.__file__} has no {name}; {suggest_name(name, classes, 'name a class in it')}")
        return validate_model_class(self.name, getattr(module, name))

    def format_user_error(self, error: BaseException) -> str:
        """The type and message of `error`, and the innermost traceback location in the model's source files."""
        source_paths = {self.source.root / path for path in self.source.files} if self.source else set()
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in source_paths]
        location = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        return f"{type(error).__name__}: {error}{location}"


def find_model(name: str) -> ModelRef:
    """Does not import the model's module."""
    if name in MODELS:
        return ModelRef(name)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        hint = f"use one of {', '.join(MODELS)}, or a class of your own as my_package.my_module:MyModel"
        raise InputError(suggest_name(name, MODELS, hint))
    model_ref = ModelRef(name, find_source(name.partition(":")[0]))
    for directory in model_ref.directories:
        if (directory / LEDGER_FILE_NAME).exists():
            raise InputError(
                f"{name} would be imported from the run directory {directory}, and no code is run from a run "
                "directory; keep the model's files in another directory, and run msa-search from there"
            )
    return model_ref
