"""Tracking of the external modules that register a property or an engine, which workers must import."""

import importlib
from collections.abc import Callable, Iterable

_module_names: list[str] = []


def track_plugin(function: Callable[..., object]) -> None:
    """Record the module that defines a registered `function`, unless that module is part of qcflow."""
    module_name = function.__module__
    if module_name == "__main__":
        raise ValueError(
            f"{function.__qualname__} is defined in __main__, which workers cannot import; "
            "define and register it in an importable module"
        )
    if module_name.partition(".")[0] != "qcflow" and module_name not in _module_names:
        _module_names.append(module_name)


def list_plugin_modules() -> tuple[str, ...]:
    return tuple(_module_names)


def import_plugin_modules(module_names: Iterable[str]) -> None:
    for module_name in module_names:
        importlib.import_module(module_name)
