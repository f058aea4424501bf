"""Assembly of a results row from the columns and flags of the registered parts."""

from qcflow.errors import STALE_FLAG, InputError
from qcflow.properties.column_types import Columns
from qcflow.properties.neutral import list_molecule_flags
from qcflow.properties.registry import (
    NEUTRAL_PART,
    collect_part_results,
    get_part_name,
    list_missing_parts,
    list_part_specs,
    list_parts,
)
from qcflow.properties.revisions import is_stale
from qcflow.recipe import Recipe
from qcflow.record import Record

# These columns come first in a row, in this order, if present.
_LEADING_COLUMNS = (
    "status",
    "lambda_h_ev",
    "lambda_e_ev",
    "homo_ev",
    "lumo_ev",
    "gap_ev",
    "flags",
    "error",
    "s1_ev",
    "sum_f",
)


def build_result_columns(record: Record | None, recipe: Recipe) -> Columns:
    """Build a molecule's columns, starting at `status`. A missing number is None; missing text is empty."""
    columns = _build_status_columns(record, recipe)
    for spec in sorted(list_part_specs(), key=lambda spec: spec.column_order):
        if spec.always_has_columns or spec.is_requested(recipe):
            part_columns = spec.build_columns(record, recipe)
            if duplicates := columns.keys() & part_columns.keys():
                raise InputError(f"the part {spec.name!r} redefines the column {min(duplicates)!r}")
            columns |= part_columns
    if recipe.structure.trim_side_chains:
        columns["computed_smiles"] = record.computed_smiles if record and record.neutral else ""
    return {name: columns[name] for name in _LEADING_COLUMNS if name in columns} | columns


def list_flags(record: Record) -> list[str]:
    """List the flags of `record`. The flags of an ion end in "_h" or "_e"."""
    reacted_names = {
        get_part_name(part) for part, failure in record.failures.items() if failure.cause == "reacted"
    }
    computed_names = set(map(get_part_name, collect_part_results(record)))
    specs = list_part_specs()
    return [
        *list_molecule_flags(record),
        *(spec.reaction_flag for spec in specs if spec.reaction_flag and spec.name in reacted_names),
        *(flag for spec in specs if spec.name in computed_names for flag in spec.list_flags(record)),
    ]


def is_unreliable(flags: str, column: str) -> bool:
    """Return whether the semicolon-separated `flags` of a row exclude its `column` from training."""
    raised_flags = {flag.strip() for flag in flags.split(";")}
    return any(
        column.startswith(spec.column_prefixes or spec.name)
        and not raised_flags.isdisjoint(spec.unreliable_flags)
        for spec in list_part_specs()
    )


def _build_status_columns(record: Record | None, recipe: Recipe) -> Columns:
    if record is None:
        return {"status": "pending", "flags": "", "error": ""}
    failed_parts = [part for part in list_parts(recipe) if part in record.failures]
    if list_missing_parts(record, recipe):
        status = "pending"
    else:
        status = "failed" if NEUTRAL_PART in failed_parts else "partial" if failed_parts else "done"
    errors = (f"{get_part_name(part)}: {record.failures[part].message}" for part in failed_parts)
    return {
        "status": status,
        "flags": ";".join([STALE_FLAG] * is_stale(record, recipe) + list_flags(record)),
        "error": "; ".join(errors),
    }
