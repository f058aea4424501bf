"""Export of relaxed geometries and their table rows as extended XYZ, SDF or an ASE database."""

import errno
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import ase.db
from ase import Atoms
from ase.calculators.calculator import all_properties
from ase.calculators.singlepoint import SinglePointCalculator
from ase.db.core import check as check_database_keys
from ase.io.extxyz import key_val_str_to_dict
from rdkit import Chem

from qcflow.record import Minimum, Record
from qcflow.store.columns import GEOMETRY_COLUMNS, ColumnSchema, assign_unique_names
from qcflow.store.results import ProjectResults
from qcflow.units import HARTREE_EV

FrameValue = str | float

_STATE_CHARGES = {"neutral": 0, "cation": 1, "anion": -1}
# Keys that readers of extended XYZ interpret.
_RESERVED_XYZ_KEYS = ("lattice", "properties", "pbc", "virial", "uid", *all_properties)


@dataclass(frozen=True)
class GeometryFrame:
    record: Record
    minimum: Minimum
    values: dict[str, FrameValue]  # the row's non-empty cells and the `GEOMETRY_COLUMNS`


def iter_geometry_frames(results: ProjectResults) -> Iterator[GeometryFrame]:
    """Yield the available neutral, cation and anion geometries of each row."""
    schema = ColumnSchema(results.table, reserved_names=GEOMETRY_COLUMNS)
    for row, cells in zip(results.table.rows, results.iter_rows(schema), strict=True):
        record = results.get_record_store(row.molecule).load_record() if row.molecule else None
        if record is None:
            continue
        named_cells = zip(schema.names, cells, strict=True)
        non_empty_cells = {name: cell for name, cell in named_cells if cell is not None and cell != ""}
        for state, minimum in record.get_geometries().items():
            charge = _STATE_CHARGES[state]
            geometry_cells: tuple[FrameValue, ...] = (
                state,
                charge,
                1 + abs(charge),
                minimum.state.energy_eh * HARTREE_EV,
            )
            yield GeometryFrame(
                record, minimum, non_empty_cells | dict(zip(GEOMETRY_COLUMNS, geometry_cells, strict=True))
            )


def write_extxyz(path: Path, frames: Iterable[GeometryFrame]) -> None:
    # ASE's writer is avoided: it drops the backslashes of SMILES, and does not escape line breaks.
    with path.open("w", encoding="ascii") as file:
        for frame in frames:
            values = _sanitise_keys(frame.values, r"[^A-Za-z0-9_]", _RESERVED_XYZ_KEYS) | {
                "energy": frame.values["energy_ev"]
            }
            info = " ".join(f"{key}={_format_xyz_value(value)}" for key, value in values.items())
            file.write(f'{len(frame.record.symbols)}\nProperties=species:S:1:pos:R:3 {info} pbc="F F F"\n')
            for symbol, (x, y, z) in zip(frame.record.symbols, frame.minimum.positions_angstrom, strict=True):
                file.write(f"{symbol:<2} {x:15.8f} {y:15.8f} {z:15.8f}\n")


def write_sdf(path: Path, frames: Iterable[GeometryFrame]) -> None:
    """Write an SDF file. Ions keep the neutral's bonds and formal charges, as their charge is delocalised."""
    # An SDWriter stream is avoided: it suppresses write errors.
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for frame_index, frame in enumerate(frames):
            mol = Chem.AddHs(Chem.MolFromSmiles(frame.record.computed_smiles))
            conformer = Chem.Conformer(mol.GetNumAtoms())
            for atom_index, position in enumerate(frame.minimum.positions_angstrom):
                conformer.SetAtomPosition(atom_index, position)
            mol.AddConformer(conformer)
            mol.SetProp("_Name", _format_sdf_line(frame.values["id"]))
            # RDKit does not write names that start with an underscore.
            for name, value in _sanitise_keys(frame.values, r"^_|[<>\x00-\x1f]", (), replacement="-").items():
                mol.SetProp(name, _format_sdf_line(value))
            file.write(Chem.SDWriter.GetText(mol, molid=frame_index))


def write_database(path: Path, frames: Iterable[GeometryFrame]) -> None:
    """Write an ASE database. `data` has the whole row; cells that ASE accepts are also key-value pairs."""
    try:
        _write_database_rows(path, frames)
    except sqlite3.OperationalError as error:
        is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        raise OSError(errno.ENOSPC if is_full else errno.EIO, str(error)) from error


def _write_database_rows(path: Path, frames: Iterable[GeometryFrame]) -> None:
    with ase.db.connect(path, type="db", use_lock_file=False) as database:
        for frame in frames:
            atoms = Atoms(frame.record.symbols, frame.minimum.positions_angstrom)
            atoms.calc = SinglePointCalculator(atoms, energy=frame.values["energy_ev"])
            values = frame.values | {"molecule_id": frame.values["id"]}
            searchable_values = {key: value for key, value in values.items() if _is_searchable(key, value)}
            database.write(atoms, key_value_pairs=searchable_values, data=frame.values)


def _sanitise_keys(
    values: Mapping[str, FrameValue],
    forbidden_pattern: str,
    reserved_names: Iterable[str],
    replacement: str = "_",
) -> dict[str, FrameValue]:
    sanitised_names = assign_unique_names(
        {name: re.sub(forbidden_pattern, replacement, name) for name in values}, reserved_names
    )
    return {sanitised_names[name]: value for name, value in values.items()}


def _format_xyz_value(value: FrameValue) -> str:
    """Format `value` for the comment line. Unless marked as JSON, ASE reads "007" as 7 and "T" as True."""
    if not isinstance(value, str):
        return str(value)
    if value.isascii() and value.isprintable() and not value.startswith("_JSON"):
        parsed_value = key_val_str_to_dict(f"key={_quote_text(value)}")["key"]
        if isinstance(parsed_value, str) and parsed_value == value:
            return _quote_text(value)
    return _quote_text(f"_JSON {json.dumps(value)}")


def _quote_text(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _format_sdf_line(value: FrameValue) -> str:
    """Format `value` on one line. In SDF, a blank line ends a value, and $$$$ ends a record."""
    line = " ".join(str(value).replace("\0", "").splitlines())
    return f" {line}" if line.startswith("$$$$") else line


def _is_searchable(key: str, value: FrameValue) -> bool:
    try:
        check_database_keys({key.lower(): value})
    except ValueError:
        return False
    # ASE parses a capitalised key as a chemical formula, and `external_tables` as tables to create.
    return key.islower() and key != "external_tables"
