"""A device table: measured donor/acceptor pairs, with their descriptors and fingerprints."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.families import FamilySpec, assign_families, parse_family_fragments
from qcflow.ml.data.flags import FlagFilter
from qcflow.ml.data.outliers import require_no_outliers
from qcflow.ml.data.protocols import LabelProtocol
from qcflow.ml.data.sources import SourceTable, TableSource, parse_number
from qcflow.ml.pairs.columns import (
    DESCRIPTOR_HEADINGS,
    find_heading,
    get_descriptor_methods,
    get_descriptor_side,
    get_single_protocol,
    get_source_name,
    list_headings,
    read_rows_by_column,
)
from qcflow.ml.pairs.molecules import ComputedMolecules, read_computed_molecules
from qcflow.ml.pairs.regressor import SIDES, parse_on_bits
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.readers.cell_types import is_missing
from qcflow.molecules.reading import ParsedRow
from qcflow.utils.text import format_count

PAIR_FEATURE_SETS = ("physical", "fingerprints", "both")
_MIN_DEVICE_COUNT = 10


@dataclass(frozen=True)
class Devices:
    """A table of measured donor/acceptor pairs, as `load_devices` returns it.

    Attributes
    ----------
    rows
        One row per device: `line`, `label`, `family`, `unit` (the replicate key) and the descriptors, and for
        each side `SIDE_id`, `SIDE_smiles` and `SIDE`, which holds the stored fingerprint bits or else the
        SMILES. Missing text is ''.
    target
        Name of the label column.
    methods
        The method, usually a level of theory, of each descriptor.
    fragments
        The SMARTS of each family, if fragments define the families.
    dropped
        Number of dropped rows by cause.
    protocol
        Level of theory and recipe of the descriptors; None in a model of format 1.
    """

    rows: pandas.DataFrame
    target: str
    methods: dict[str, str]
    fragments: dict[str, str]
    dropped: dict[str, int]
    protocol: LabelProtocol | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def y(self) -> np.ndarray:
        """The labels, shape (n_devices,), in the unit of the table."""
        return self.rows["label"].to_numpy(float)

    @property
    def families(self) -> np.ndarray:
        """The family of each device, shape (n_devices,); '' means no family."""
        return self.rows["family"].to_numpy(object)

    def X(self, features: str | None = None) -> pandas.DataFrame:
        """Return the input columns of `PairRegressor`.

        Parameters
        ----------
        features
            `physical` (the descriptors), `fingerprints` or `both`; see `resolve_feature_set` for None.

        Returns
        -------
        pandas.DataFrame
            One row per device: the descriptors, then `donor` and `acceptor` where the table has structures
            for that side.

        Raises
        ------
        InputError
            If the table lacks the requested features.
        """
        features = self.resolve_feature_set(features)
        columns = [] if features == "fingerprints" else list(self.methods)
        sides = [side for side in SIDES if features != "physical" and (self.rows[side] != "").any()]
        for side in sides:
            for line in self.rows["line"][self.rows[side] == ""]:
                raise InputError(f"line {line} of the device table has no {side}_smiles or {side}_on_bits")
        if features != "physical" and not sides:
            raise InputError(
                "the device table has no fingerprints: give it the columns donor_smiles and acceptor_smiles, "
                "or donor_on_bits and acceptor_on_bits, or pass --fingerprints"
            )
        if features != "fingerprints" and not columns:
            raise InputError(
                f"the device table has no descriptors: give it the columns {', '.join(DESCRIPTOR_HEADINGS)}, "
                "name others with --descriptor, or take them from a project with --computed"
            )
        return self.rows[[*columns, *sides]]

    def resolve_feature_set(self, features: str | None) -> str:
        """Validate a feature set name, or select the default.

        Parameters
        ----------
        features
            `physical`, `fingerprints`, `both` or None.

        Returns
        -------
        str
            `features`; for None, `physical` if the table has descriptors, and otherwise `fingerprints`.

        Raises
        ------
        InputError
            If `features` is unknown.
        """
        if features not in (None, *PAIR_FEATURE_SETS):
            raise InputError(
                f"the features of a pair model are {', '.join(PAIR_FEATURE_SETS)}, not '{features}'"
            )
        return features or ("physical" if self.methods else "fingerprints")

    def format_summary(self) -> str:
        """Summarise the table in one sentence.

        Returns
        -------
        str
            The numbers of devices, of descriptors, and of dropped rows by cause.
        """
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self.dropped.items())
        dropped_summary = f"dropped {sum(self.dropped.values()):,}" + (f" ({causes})" if causes else "")
        descriptor_summary = format_count(len(self.methods), "descriptor")
        return f"{format_count(len(self), 'device')} with {descriptor_summary}; {dropped_summary}."


def load_devices(
    table: TableSource,
    target: str,
    *,
    families: FamilySpec | None = None,
    descriptors: Sequence[str] = (),
    fingerprints: TableSource | None = None,
    computed: TableSource | None = None,
    recipe: str | Path | None = None,
    keep_outliers: bool = False,
    seed: int = 0,
) -> Devices:
    """Read a table of measured donor/acceptor pairs.

    Rows whose target or descriptor is missing or flagged as unreliable are dropped and counted.

    Parameters
    ----------
    table
        A file or DataFrame with one row per device.
    target
        Name of the label column, such as `PCE`.
    families
        A column name, `scaffold`, `acceptors`, `random:N`, or fragments as `NAME=SMARTS` or as a mapping.
        Structures are matched on the acceptor. None assigns no families.
    descriptors
        Names of numeric columns to use. The default is the nine descriptors of Zhao et al. (energies in eV),
        or none if the table has none of them and `computed` is None.
    fingerprints
        A second table with `acceptor_on_bits` and optionally `donor_on_bits`, joined on the columns that the
        two tables share.
    computed
        A project or table of molecules from which to look up the descriptors by SMILES.
    recipe
        The recipe to select if `computed` has several.
    keep_outliers
        Whether to accept outliers in the target and descriptor columns of `table`.
    seed
        Seed of `random:N` families.

    Returns
    -------
    Devices
        The complete rows.

    Raises
    ------
    InputError
        If a column is missing, a value is invalid or an outlier, levels of theory are mixed, fewer than 10
        devices remain, or the labels are constant.
    """
    source_name = get_source_name(table)
    rows = read_rows_by_column(table, target, "--target")
    if fingerprints is not None:
        rows = _join_fingerprints(rows, fingerprints)
    source_table = SourceTable(source_name, table, rows)
    table_headings = source_table.headings
    frame = pandas.DataFrame({"line": [row.line for row in rows]})
    is_flagged = np.zeros(len(rows), bool)

    def read_column(column: str) -> np.ndarray:
        flag_filter = FlagFilter(source_table.find_column(column) or column, table_headings)
        values = np.array([parse_number(row, column, source_name) for row in rows])
        is_excluded = np.array([flag_filter.excludes_value(row.extra) for row in rows]) & np.isfinite(values)
        values[is_excluded] = np.nan
        is_flagged[is_excluded] = True
        if not keep_outliers:
            require_no_outliers(column, values, [f"{source_name}, line {row.line}" for row in rows])
        return values

    frame["label"] = read_column(target)
    for side in SIDES:
        frame[f"{side}_id"] = _read_text_column(rows, f"{side}_id", source_name, str)
        frame[f"{side}_smiles"] = smiles = _read_text_column(
            rows, f"{side}_smiles", source_name, canonicalize_smiles
        )
        bits = _read_text_column(
            rows, f"{side}_on_bits", source_name, lambda text: " ".join(map(str, parse_on_bits(text)))
        )
        frame[side] = [
            stored_bits or side_smiles for stored_bits, side_smiles in zip(bits, smiles, strict=True)
        ]
    descriptor_names = _resolve_descriptor_names(
        descriptors, table_headings, target, source_name, computed is not None
    )
    row_values = [row.extra for row in rows]
    if computed is None:
        headings = {name: find_heading(name, table_headings) or name for name in descriptor_names}
        values = pandas.DataFrame({name: read_column(headings[name]) for name in descriptor_names})
        protocol = _get_table_protocol(source_table, frame["label"].notna().to_numpy())
        methods = get_descriptor_methods(source_table, protocol.level, headings)
    else:
        molecules = read_computed_molecules(computed, descriptor_names, recipe)
        values, lumo_columns = _look_up_descriptors(frame, molecules)
        methods = molecules.methods
        protocol = molecules.protocol
        row_values = [
            table_values | lumo_values
            for table_values, lumo_values in zip(row_values, lumo_columns, strict=True)
        ]
    frame = frame.join(values)
    is_missing_value = frame[["label", *descriptor_names]].isna().rename(columns={"label": target})
    causes = ("without " + is_missing_value.idxmax(axis=1)).mask(is_flagged, "flagged")
    dropped_counts = Counter(causes[is_missing_value.any(axis=1)])
    complete_indices = np.flatnonzero(~is_missing_value.any(axis=1))
    frame = frame.iloc[complete_indices].reset_index(drop=True)
    frame["unit"] = replicate_keys = _compute_replicate_keys(frame, descriptor_names)
    frame["family"] = ""
    devices = Devices(frame, target, methods, {}, dict(dropped_counts), protocol)
    if len(frame) < _MIN_DEVICE_COUNT or np.ptp(devices.y) == 0:
        requirement = f"at least {_MIN_DEVICE_COUNT} devices, and {target} must not be constant"
        raise InputError(f"{source_name} has {devices.format_summary()} A model needs {requirement}")
    if families is None:
        return devices
    complete_rows = [row_values[index] for index in complete_indices]
    frame["family"] = assign_families(
        families, complete_rows, list(frame["acceptor_smiles"]), replicate_keys, seed
    )
    return replace(devices, fragments=parse_family_fragments(families))


def _read_text_column(
    rows: Sequence[ParsedRow], name: str, source_name: str, normalise_text: Callable[[str], str]
) -> list[str]:
    column = find_heading(name, list_headings(rows)) or name
    texts = []
    for row in rows:
        try:
            texts.append("" if is_missing(text := row.extra.get(column, "")) else normalise_text(text))
        except InputError as error:
            raise InputError(f"{source_name}, line {row.line}: {column}: {error}") from None
    return texts


def _resolve_descriptor_names(
    requested_names: Sequence[str],
    headings: list[str],
    target: str,
    source_name: str,
    has_computed_source: bool,
) -> list[str]:
    """Return the descriptor names, with the headings of Zhao et al. translated to qcflow's.

    The default is their nine descriptors, or none if the table has none of them and `has_computed_source`
    is false.
    """
    names = [
        next((name for name in DESCRIPTOR_HEADINGS if find_heading(name, [requested_name])), requested_name)
        for requested_name in requested_names
    ]
    if not names and (
        has_computed_source or any(find_heading(name, headings) for name in DESCRIPTOR_HEADINGS)
    ):
        names = list(DESCRIPTOR_HEADINGS)
    for name in names:
        if find_heading(name, [target, "line", "label", "unit", "family", *SIDES]):
            raise InputError(f"'{name}' cannot be a descriptor: it is the target, or a reserved name")
        if has_computed_source and not get_descriptor_side(name):
            raise InputError(f"with --computed, write the descriptor as donor_{name} or acceptor_{name}")
        if not has_computed_source and not find_heading(name, headings):
            raise InputError(
                f"{source_name} has no column {name}; choose with --descriptor from {', '.join(headings)}"
            )
    return list(dict.fromkeys(names))


def _join_fingerprints(rows: list[ParsedRow], table: TableSource) -> list[ParsedRow]:
    fingerprint_rows = read_rows_by_column(table, "acceptor_on_bits", "the stored bits")
    source_name = get_source_name(table)
    device_headings = list_headings(rows)
    shared_headings = {
        name: heading
        for name in list_headings(fingerprint_rows)
        if (heading := find_heading(name, device_headings))
    }

    def get_join_key(row: ParsedRow, columns: Iterable[str]) -> tuple[str, ...]:
        return tuple(row.extra.get(name, "").removesuffix(".0") for name in columns)

    fingerprints_by_key = {get_join_key(row, shared_headings): row.extra for row in fingerprint_rows}
    if not shared_headings or len(fingerprints_by_key) < len(fingerprint_rows):
        raise InputError(f"{source_name} must share with the device table columns that form a unique key")
    for row in rows:
        if row.smiles and get_join_key(row, shared_headings.values()) not in fingerprints_by_key:
            raise InputError(
                f"{source_name}: nothing matches the device on line {row.line} in {list(shared_headings)}"
            )
    return [
        replace(
            row, extra=row.extra | fingerprints_by_key.get(get_join_key(row, shared_headings.values()), {})
        )
        for row in rows
    ]


def _get_table_protocol(source: SourceTable, is_labelled: np.ndarray) -> LabelProtocol:
    """Return the protocol of the labelled rows.

    A device table's `recipe` column may describe the fabrication, so only a built-in recipe name counts.
    """
    indices = np.flatnonzero(is_labelled).tolist() or [0]
    protocols = [source.protocols[index] for index in indices]
    protocols = [
        protocol if protocol.settings else replace(protocol, recipe_name="") for protocol in protocols
    ]
    return get_single_protocol(source, protocols, [source.rows[index] for index in indices])


def _look_up_descriptors(
    frame: pandas.DataFrame, molecules: ComputedMolecules
) -> tuple[pandas.DataFrame, list[dict[str, str]]]:
    """Return the descriptors of each device, and the columns that locate its acceptor's LUMO."""
    values_by_smiles = molecules.values.groupby(np.array(molecules.smiles)).first()
    values = pandas.DataFrame()
    for name in molecules.methods:
        if not any(smiles := frame[f"{get_descriptor_side(name)}_smiles"]):
            raise InputError(f"--computed needs the column {smiles.name} in the device table")
        values[name] = smiles.map(values_by_smiles[name]).astype(float)
    lumo_columns_by_smiles = {
        smiles: {name: row.extra.get(name, "") for name in ("lumo_weights", "computed_smiles")}
        for smiles, row in zip(molecules.smiles, molecules.rows, strict=True)
    }
    return values, [lumo_columns_by_smiles.get(smiles, {}) for smiles in frame["acceptor_smiles"]]


def _compute_replicate_keys(frame: pandas.DataFrame, descriptors: list[str]) -> list[str]:
    """Return a key per device that identifies its pair: by SMILES, else by ids, else by features."""
    key_column_options = ([f"{side}{suffix}" for side in SIDES] for suffix in ("_smiles", "_id"))
    columns = next(
        (key_columns for key_columns in key_column_options if (frame[key_columns] != "").all(axis=None)),
        [*SIDES, *descriptors],
    )
    return [repr(key_values) for key_values in frame[columns].itertuples(index=False, name=None)]
