"""The columns that describe a donor or an acceptor, and the method behind each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas

from qcflow.errors import InputError
from qcflow.ml.data.protocols import LabelProtocol, find_conflicts
from qcflow.ml.data.sources import SourceTable, TableSource
from qcflow.ml.utils.headings import normalise_heading
from qcflow.molecules.reading import ParsedRow, read_rows
from qcflow.recipe import Spectrum

# The nine descriptors of Zhao, del Cueto and Troisi. Each key is a side followed by a column of a project's
# results, and each value is the heading in their paper.
DESCRIPTOR_HEADINGS = {
    "donor_homo_ev": "HOMO-D",
    "donor_lumo_ev": "LUMO-D",
    "acceptor_lumo_ev": "LUMO-A",
    "donor_lambda_h_ev": "Reor-D",
    "acceptor_lambda_e_ev": "Reor-A",
    "donor_sum_f": "sum of f-D",
    "acceptor_sum_f": "sum of f-A",
    "donor_logp": "XLOGP3-D",
    "acceptor_logp": "XLOGP3-A",
}


def get_descriptor_quantity(descriptor: str) -> str:
    """Return the project column of a descriptor, such as `lumo_ev` for `acceptor_lumo_ev`."""
    return descriptor.removeprefix("donor_").removeprefix("acceptor_")


def get_descriptor_side(descriptor: str) -> str:
    """Return `donor` or `acceptor`, or '' if the name has neither prefix."""
    return descriptor.removesuffix(get_descriptor_quantity(descriptor)).removesuffix("_")


def find_heading(name: str, headings: Iterable[str], allow_missing_side: bool = False) -> str | None:
    """Return the heading that matches the column `name`, or None.

    With `allow_missing_side`, for tables of single molecules, the heading may omit the side prefix.
    """
    table_headings = list(headings)
    spellings = [
        *[get_descriptor_quantity(name)] * allow_missing_side,
        name,
        DESCRIPTOR_HEADINGS.get(name, name),
    ]
    return next(
        (
            heading
            for spelling in spellings
            for heading in table_headings
            if normalise_heading(heading) == normalise_heading(spelling)
        ),
        None,
    )


def list_headings(rows: Sequence[ParsedRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.extra))


def get_source_name(table: TableSource) -> str:
    return "the DataFrame" if isinstance(table, pandas.DataFrame) else str(table)


def read_rows_by_column(table: TableSource, required_column: str, option_name: str) -> list[ParsedRow]:
    """Read a table that may have no SMILES column.

    `required_column` identifies the header row. Error messages call it `option_name`.
    """
    try:
        source = table if isinstance(table, pandas.DataFrame) else Path(table)
        rows = list(read_rows(source, smiles_column=required_column, id_column=required_column))
    except InputError as error:
        raise InputError(str(error).replace("--smiles-column", option_name)) from None
    for row in rows:
        if row.problem and row.smiles:
            raise InputError(f"{get_source_name(table)}, line {row.line}: {row.problem}")
    return [replace(row, extra={required_column: row.smiles} | row.extra) for row in rows]


def get_single_protocol(
    source: SourceTable, protocols: Sequence[LabelProtocol], rows: Sequence[ParsedRow]
) -> LabelProtocol:
    """Return the protocol common to `rows`, given one of `protocols` per row; raise if they conflict."""
    if conflicts := find_conflicts(protocols):
        conflict_list = "; ".join(
            f"line {rows[protocols.index(conflict)].line}: {conflict}" for conflict in conflicts
        )
        raise InputError(
            f"{source.name} mixes levels of theory or recipes ({conflict_list}); "
            "keep the rows of one. In a table of molecules, --recipe NAME selects them"
        )
    return next((protocol for protocol in protocols if protocol.recipe_name), protocols[0])


def get_descriptor_methods(source: SourceTable, level: str, headings: dict[str, str]) -> dict[str, str]:
    """Return the method of each descriptor. Only values of the same method are comparable."""
    method_overrides = {"logp": "Crippen logP"}
    if source.recipe and (spectrum := source.recipe.spectrum) and spectrum != Spectrum():
        method_overrides["sum_f"] = (
            f"{level}, {'TDA' if spectrum.tda else 'TD-DFT'} to {spectrum.cutoff_ev:g} eV"
        )
    return {
        name: "XLOGP3"
        if "xlogp3" in heading.lower()
        else method_overrides.get(get_descriptor_quantity(name), level)
        for name, heading in headings.items()
    }
