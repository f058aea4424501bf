"""The registry of parts: the calculations on one molecule that succeed or fail separately.

A part is identified by the name of its `PartSpec`, followed by "-KEY" if it has settings, as in a spectrum.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from qcflow.errors import InputError
from qcflow.properties import neutral, reorganisation, spectrum
from qcflow.properties.column_types import Columns
from qcflow.properties.flags import UNRELIABLE_FLAGS
from qcflow.recipe import CARRIER_CHARGES, Carrier, Recipe
from qcflow.record import Record
from qcflow.utils.plugins import track_plugin

NEUTRAL_PART = "neutral"
PLUGIN_FIELD = "plugin_results"


@dataclass(frozen=True, kw_only=True)
class PartSpec:
    """How one part is requested, stored and tabulated. Every other part depends on the neutral.

    Parameters
    ----------
    name : str
        Lower-case letters, digits and underscores. It is stored in records, so it must never change.
    relative_cost : float
        Run time as a fraction of that of the default recipe (neutral 0.3, each carrier 0.35).
    is_requested : callable
        ``(recipe) -> bool``: whether the recipe includes the part.
    build_columns : callable
        ``(record or None, recipe) -> {column name: value}``, with the same names whether or not the part is
        computed. A missing number is None, and missing text is "". A name ends in its unit, as in `t1_ev`.
    list_flags : callable
        ``(record) -> flags``, called only for a record that holds the part's result.
    unreliable_flags : tuple of str
        The flags that exclude the part's columns from training.
    column_prefixes : tuple of str
        Prefixes of the columns to which `unreliable_flags` apply; by default `name`.
    reaction_flag : str, optional
        The flag for a failure with the cause "reacted".
    get_settings_key : callable, optional
        ``(recipe) -> str``: a key of the recipe's settings on which the result depends, beyond `Recipe.key`.
    record_field : str
        The field of `Record` that holds the result, or a dictionary of results. Plugins keep the default.
    always_has_columns : bool
        Whether a table has the columns even if its recipe does not request the part.
    column_order : int
        Parts with a lower value come first in a row; ties keep the order of registration.
    """

    name: str
    relative_cost: float
    is_requested: Callable[[Recipe], bool]
    build_columns: Callable[[Record | None, Recipe], Columns]
    list_flags: Callable[[Record], Iterable[str]] = lambda record: ()
    unreliable_flags: tuple[str, ...] = ()
    column_prefixes: tuple[str, ...] = ()
    reaction_flag: str | None = None
    get_settings_key: Callable[[Recipe], str] | None = None
    record_field: str = PLUGIN_FIELD
    always_has_columns: bool = False
    column_order: int = 0


def _create_carrier_spec(carrier: Carrier) -> PartSpec:
    suffix = reorganisation.FLAG_SUFFIXES[carrier]
    return PartSpec(
        name=carrier,
        relative_cost=reorganisation.RELATIVE_COST,
        is_requested=lambda recipe: carrier in recipe.carriers,
        build_columns=lambda record, recipe: reorganisation.build_carrier_columns(record, carrier),
        list_flags=lambda record: reorganisation.list_carrier_flags(record, carrier),
        unreliable_flags=tuple(flag + suffix for flag in UNRELIABLE_FLAGS),
        column_prefixes=reorganisation.COLUMN_PREFIXES[carrier],
        reaction_flag=f"reacted{suffix}",
        record_field="ions",
        always_has_columns=True,
        column_order=-1,
    )


_BUILTIN_SPECS = (
    PartSpec(
        name=NEUTRAL_PART,
        relative_cost=neutral.RELATIVE_COST,
        is_requested=lambda recipe: True,
        build_columns=neutral.build_neutral_columns,
        list_flags=neutral.list_neutral_flags,
        unreliable_flags=UNRELIABLE_FLAGS,
        column_prefixes=("",),  # every column depends on the neutral
        reaction_flag="reacted",
        record_field="neutral",
    ),
    *map(_create_carrier_spec, CARRIER_CHARGES),
    PartSpec(
        name="spectrum",
        relative_cost=spectrum.RELATIVE_COST,
        is_requested=lambda recipe: recipe.spectrum is not None,
        build_columns=spectrum.build_spectrum_columns,
        get_settings_key=lambda recipe: recipe.spectrum.key if recipe.spectrum else "",
        record_field="spectra",
    ),
)
_specs = {spec.name: spec for spec in _BUILTIN_SPECS}


def register_part(spec: PartSpec) -> None:
    """Add a part, which is computed after those registered before it.

    Call this at import time of the module that defines `spec.build_columns`; workers import that module.
    `qcflow.workflow.registry.register_calculation` registers the function that computes the part.

    Parameters
    ----------
    spec : PartSpec
        How the part is requested, stored and tabulated.

    Raises
    ------
    ValueError
        If `spec.name` is invalid or already registered, `spec.record_field` is not the default, or
        `spec.build_columns` is defined in ``__main__``.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", spec.name):
        raise ValueError(f"name must consist of lower-case letters, digits and underscores: {spec.name!r}")
    if spec.name in _specs:
        raise ValueError(f"a part with the name {spec.name!r} is already registered")
    if spec.record_field != PLUGIN_FIELD:
        raise ValueError(f"record_field of a plugin must be {PLUGIN_FIELD!r}, not {spec.record_field!r}")
    track_plugin(spec.build_columns)
    _specs[spec.name] = spec


def list_part_specs() -> list[PartSpec]:
    """List all registered specs, in the order of computation."""
    return list(_specs.values())


def list_plugin_specs() -> list[PartSpec]:
    return [spec for spec in _specs.values() if spec.record_field == PLUGIN_FIELD]


def get_part_name(part: str) -> str:
    """Return `part` without its settings key."""
    return part.partition("-")[0]


def get_part_spec(part: str) -> PartSpec:
    """Return the spec of `part`. Raise InputError if `part` is not registered."""
    if spec := _specs.get(get_part_name(part)):
        return spec
    raise InputError(f"unknown part {part!r}; the registered parts are {', '.join(_specs)}")


def list_parts(recipe: Recipe) -> list[str]:
    """List the parts that `recipe` requests, in the order of computation."""
    return [
        f"{spec.name}-{spec.get_settings_key(recipe)}" if spec.get_settings_key else spec.name
        for spec in _specs.values()
        if spec.is_requested(recipe)
    ]


def has_part(record: Record, part: str) -> bool:
    """Return whether `record` holds the result of `part`. Raise InputError if `part` is not registered."""
    return part in _get_spec_results(record, get_part_spec(part))


def list_missing_parts(record: Record, recipe: Recipe) -> list[str]:
    """List the parts of `recipe` that are neither computed nor failed, in the order of computation."""
    if NEUTRAL_PART in record.failures:
        return []
    return [part for part in list_parts(recipe) if not has_part(record, part) and part not in record.failures]


def collect_part_results(record: Record) -> dict[str, Any]:
    """Return all results in `record` by part, including the results of plugins that are not loaded."""
    results: dict[str, Any] = {}
    for spec in _BUILTIN_SPECS:
        results |= _get_spec_results(record, spec)
    return results | {part: value for part, value in record.plugin_results.items() if not _is_builtin(part)}


def set_part_result(record: Record, part: str, result: Any) -> None:
    """Store `result` in `record`. A part that is not built in goes to `plugin_results`, registered or not."""
    field_name = get_part_spec(part).record_field if _is_builtin(part) else PLUGIN_FIELD
    if field_name == PLUGIN_FIELD:
        record.plugin_results[part] = result
    elif isinstance(results := getattr(record, field_name), dict):
        results[part.rpartition("-")[2]] = result
    else:
        setattr(record, field_name, result)


def clear_part_results(record: Record) -> None:
    """Reset every result field to its default. A shallow copy of `record` keeps its results."""
    for field_name in {PLUGIN_FIELD, *(spec.record_field for spec in _BUILTIN_SPECS)}:
        setattr(record, field_name, Record.model_fields[field_name].get_default())


def _is_builtin(part: str) -> bool:
    return any(spec.name == get_part_name(part) for spec in _BUILTIN_SPECS)


def _get_spec_results(record: Record, spec: PartSpec) -> dict[str, Any]:
    """Return the results of `spec` by part. A built-in dictionary is keyed by part name or settings key."""
    content = getattr(record, spec.record_field)
    if not isinstance(content, dict):
        return {} if content is None else {spec.name: content}
    if spec.record_field == PLUGIN_FIELD:
        return {part: result for part, result in content.items() if get_part_name(part) == spec.name}
    if spec.get_settings_key is None:
        return {spec.name: content[spec.name]} if spec.name in content else {}
    return {f"{spec.name}-{settings_key}": result for settings_key, result in content.items()}
