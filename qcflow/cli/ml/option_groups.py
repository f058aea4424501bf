"""Groups of options that a command receives as one typed parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from typer import Context

from qcflow.errors import InputError


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each dataclass parameter of `command` by its fields, in the signature that Typer reads.

    Field names must be unique within a command, and annotations must not be strings.
    The groups omit `eq`, `repr` and `frozen`, since generating those methods would slow every command.
    """
    group_classes: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            group_classes[parameter.name] = parameter.annotation
            parameters += inspect.signature(group_classes[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call_with_groups(**arguments: Any) -> None:
        groups = {
            name: group_class(*(arguments.pop(field.name) for field in dataclasses.fields(group_class)))
            for name, group_class in group_classes.items()
        }
        command(**arguments, **groups)

    # Keyword-only parameters may be in any order, with or without defaults.
    signature = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    call_with_groups.__signature__ = signature  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_with_groups


def reject_options(context: Context, option_names: Sequence[str], reason: str) -> None:
    """Raise `InputError` for the first of `option_names`, such as `--folds`, that is on the command line."""
    command_line_options = {
        option_name
        for parameter in context.command.params
        if (source := context.get_parameter_source(parameter.name or "")) and source.name == "COMMANDLINE"
        for option_name in parameter.opts
    }
    for option_name in option_names:
        if option_name in command_line_options:
            raise InputError(f"{option_name} {reason}")
