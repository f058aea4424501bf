"""Loading a validated model from a built-in TOML file or a user's file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from qcflow.errors import InputError

ModelT = TypeVar("ModelT", bound=BaseModel)


def find_builtin_files(directory_name: str) -> dict[str, Path]:
    """Return the TOML files that qcflow ships in `directory_name`, keyed by file stem."""
    package_directory = Path(__file__).parents[1]
    # A wheel has the directory inside the package; a checkout has it beside the package.
    directory = package_directory / directory_name
    if not directory.is_dir():
        directory = package_directory.parent / directory_name
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def load_toml_model(
    model_type: type[ModelT],
    source: str | Path,
    builtin_files: Mapping[str, Path],
    *,
    label: str,
    name_field: str | None = None,
    model_error_key: str = "",
) -> ModelT:
    """Parse a TOML file and validate it.

    Parameters
    ----------
    model_type
        The pydantic model that the file must satisfy.
    source
        A path, or a key of `builtin_files`. A `Path` is never looked up as a key.
    builtin_files
        The result of `find_builtin_files`.
    label
        The kind of file in error messages, such as "recipe".
    name_field
        A field that defaults to the file's stem.
    model_error_key
        The key under which an error of a model-level validator is reported.

    Returns
    -------
    ModelT
        The validated instance of `model_type`.

    Raises
    ------
    InputError
        If the file is absent, is not TOML or fails validation. The message lists every invalid key.
    """
    path = builtin_files.get(source, Path(source)) if isinstance(source, str) else source
    if not path.is_file():
        raise InputError(f"{label} '{source}' is neither a file nor one of: {', '.join(builtin_files)}")
    defaults = {name_field: path.stem} if name_field else {}
    try:
        return model_type.model_validate(defaults | tomllib.loads(path.read_text("utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{label} {path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise InputError(f"{label} {path}: {_format_validation_error(error, model_error_key)}") from None


def _format_validation_error(error: ValidationError, model_error_key: str) -> str:
    messages = []
    for details in error.errors():
        key = ".".join(map(str, details["loc"])) or model_error_key
        message = "unknown key" if details["type"] == "extra_forbidden" else details["msg"]
        messages.append(f"{key}: {message.removeprefix('Value error, ')}")
    return "; ".join(messages)
