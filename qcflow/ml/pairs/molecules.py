"""Single molecules with computed descriptors, from a project or a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas
from rdkit.Chem.Crippen import MolLogP

from qcflow.errors import InputError
from qcflow.ml.data.flags import FlagFilter
from qcflow.ml.data.protocols import LabelProtocol
from qcflow.ml.data.sources import TableSource, parse_number, read_source
from qcflow.ml.pairs.columns import (
    find_heading,
    get_descriptor_methods,
    get_descriptor_quantity,
    get_single_protocol,
    get_source_name,
)
from qcflow.molecules.identity import standardize_molecule
from qcflow.molecules.reading import ParsedRow


@dataclass(frozen=True)
class ComputedMolecules:
    """The molecules of a project or table, one per input row.

    `values` has a column per descriptor, NaN if missing or flagged; `value_errors` gives the reason.
    """

    source_name: str
    rows: list[ParsedRow]
    smiles: list[str]  # canonical, or '' for a row without a molecule
    row_errors: list[str]  # why the row has no molecule, or ''
    values: pandas.DataFrame
    value_errors: pandas.DataFrame
    methods: dict[str, str]
    protocol: LabelProtocol


def read_computed_molecules(
    table: TableSource,
    descriptors: Sequence[str],
    recipe: str | Path | None = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
) -> ComputedMolecules:
    [source_table] = read_source(table, get_source_name(table), recipe, smiles_column, id_column)
    source_name = source_table.name
    rows = source_table.rows
    table_headings = source_table.headings
    headings = {
        name: find_heading(name, table_headings, allow_missing_side=True) or get_descriptor_quantity(name)
        for name in descriptors
    }
    if missing_headings := [
        heading for heading in headings.values() if heading not in (*table_headings, "logp")
    ]:
        raise InputError(
            f"{source_name} has no column {' or '.join(dict.fromkeys(missing_headings))}. "
            "`qcflow run --recipe acceptor` computes all nine default descriptors; "
            "in a project with several tables, select one with --recipe"
        )
    flag_filters = {
        column: FlagFilter(source_table.find_column(column) or column, table_headings)
        for column in headings.values()
    }
    # `recipe` may refer to another table of the command. If it selects no row here, all rows are used.
    is_selected = source_table.select_rows(recipe)
    identities = list(source_table.identify_rows(is_selected if any(is_selected) else [True] * len(rows)))

    def read_descriptor(row: ParsedRow, smiles: str, row_error: str, column: str) -> tuple[float, str]:
        if row_error:
            return math.nan, ""
        if column not in table_headings:
            return MolLogP(standardize_molecule(smiles)), ""
        if column != "logp" and flag_filters[column].excludes_value(row.extra):
            return math.nan, f"{column} is flagged as unreliable"
        value = parse_number(row, column, source_name)
        return value, f"no {column}" if math.isnan(value) else ""

    descriptor_rows = [
        [read_descriptor(row, *identity, column) for column in headings.values()]
        for row, identity in zip(rows, identities, strict=True)
    ]
    values, value_errors = (
        pandas.DataFrame(
            [[value_and_error[field_index] for value_and_error in row] for row in descriptor_rows],
            range(len(rows)),
            list(headings),
        )
        for field_index in (0, 1)
    )
    valid_indices = [index for index, (smiles, _) in enumerate(identities) if smiles] or [0]
    protocols = [source_table.protocols[index] for index in valid_indices]
    protocol = get_single_protocol(source_table, protocols, [rows[index] for index in valid_indices])
    methods = get_descriptor_methods(source_table, protocol.level, headings)
    smiles = [row_smiles for row_smiles, _ in identities]
    row_errors = [row_error for _, row_error in identities]
    return ComputedMolecules(source_name, rows, smiles, row_errors, values, value_errors, methods, protocol)
