"""Ranking candidate acceptors for one donor."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.data.families import FamilySpec, match_fragment_family, parse_family_fragments
from qcflow.ml.data.sources import TableSource
from qcflow.ml.pairs.columns import get_descriptor_quantity, get_descriptor_side
from qcflow.ml.pairs.domain import find_structural_violations
from qcflow.ml.pairs.donors import Donor, build_computed_donor, find_device_donor, find_donor_index
from qcflow.ml.pairs.levels import MIN_SHARED_MOLECULE_COUNT, LevelConversion, calibrate_descriptors
from qcflow.ml.pairs.model import PairModel, load_pair_model
from qcflow.ml.pairs.molecules import ComputedMolecules, read_computed_molecules
from qcflow.ml.training.domain import OUT_OF_DOMAIN
from qcflow.ml.utils.outputs import check_table_output, join_input_columns, write_table
from qcflow.utils.progress import ProgressDisplay

_LUMO_DESCRIPTOR = "acceptor_lumo_ev"
_SUM_F_DESCRIPTOR = "acceptor_sum_f"
_TRAILING_COLUMNS = ("family", "outside_range", "calibration", "left_out")


def screen(
    model: PairModel | str | Path,
    candidates: TableSource,
    donor: str | int,
    output: str | Path | None = None,
    *,
    donors: TableSource | None = None,
    reference: TableSource | None = None,
    max_lumo: float = -2.85,
    min_sum_f: float = 0.8,
    known_families: FamilySpec | None = None,
    keep_known: bool = False,
    uncalibrated: bool = False,
    recipe: str | Path | None = None,
    smiles_column: str | None = None,
    id_column: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> pandas.DataFrame:
    """Rank candidate acceptors by the predicted target of their pair with one donor.

    Parameters
    ----------
    model
        A `PairModel` or its directory.
    candidates
        A project, or a table with SMILES and a project's column names.
    donor
        The id or SMILES of the donor, or `line:N` of the device table. It is looked up in `donors` if that is
        given, and otherwise in the device table and then in `candidates`.
    output
        Path of a CSV file for the result; None writes nothing.
    donors
        A project or table that contains the donor.
    reference
        A project or table with molecules of the device table, computed like `candidates`, for calibrating the
        descriptors.
    max_lumo
        Maximum LUMO energy of a candidate after calibration, in eV; infinity disables the filter.
    min_sum_f
        Minimum sum of oscillator strengths after calibration; 0 disables the filter.
    known_families
        Fragments whose molecules are excluded: `acceptors`, `NAME=SMARTS` or a mapping. The default is the
        model's fragments, or else `acceptors`.
    keep_known
        Whether to rank candidates that are in the device table or in a known family.
    uncalibrated
        Whether to use the unconverted values of descriptors whose calibration fails. The intervals are then
        NaN.
    recipe
        The recipe to select if a project or table has several.
    smiles_column, id_column
        Names of the columns of `candidates`; None detects them.
    overwrite
        Whether to replace an `output` that does not hold an earlier ranking.
    quiet
        Whether to suppress the messages on the donor and the calibration.

    Returns
    -------
    pandas.DataFrame
        One row per candidate: those that pass the filters, highest prediction first, then the others with the
        reason in `left_out`. `TARGET_pred`, and `TARGET_low` and `TARGET_high` (a 90% interval), are in the
        unit of the target. `docs/screening.md` defines every column.

    Raises
    ------
    InputError
        If the donor is not found, a descriptor column is missing, a required calibration fails, or `output`
        may not be written.
    """
    if output is not None:
        input_paths = [
            input_source
            for input_source in (candidates, donors, reference)
            if isinstance(input_source, str | Path)
        ]
        check_table_output(Path(output), input_paths, _TRAILING_COLUMNS, "ranked candidates", overwrite)
    if math.isnan(max_lumo) or math.isnan(min_sum_f):
        raise InputError(f"max_lumo and min_sum_f must be numbers, not {max_lumo} and {min_sum_f}")
    model = load_pair_model(model)
    print_message = ProgressDisplay(quiet).print_message
    devices = model.devices
    descriptors = model.regressor.descriptors_
    fragments = parse_family_fragments(known_families or devices.fragments or "acceptors")
    if not fragments:
        raise InputError(f"known_families must be `acceptors` or NAME=SMARTS, not {known_families}")
    donor_descriptors = _select_donor_descriptors(descriptors)
    filter_descriptors = [_LUMO_DESCRIPTOR] * (max_lumo < math.inf) + [_SUM_F_DESCRIPTOR] * (min_sum_f > 0)
    acceptor_descriptors = list(
        dict.fromkeys([*filter_descriptors, *(name for name in descriptors if name not in donor_descriptors)])
    )

    def read_references(names: Sequence[str]) -> list[ComputedMolecules]:
        return [] if reference is None else [read_computed_molecules(reference, names, recipe)]

    candidate_molecules = read_computed_molecules(
        candidates, acceptor_descriptors, recipe, smiles_column, id_column
    )
    resolved_donor = find_device_donor(devices, str(donor), donor_descriptors) if donors is None else None
    if resolved_donor is None:
        if donors is None:
            # Check the name first: a mistyped donor is more likely than a missing column.
            find_donor_index(str(donor), candidate_molecules)
            donor_molecules = read_computed_molecules(
                candidates, donor_descriptors, recipe, smiles_column, id_column
            )
        else:
            donor_molecules = read_computed_molecules(donors, donor_descriptors, recipe)
        resolved_donor = build_computed_donor(
            devices, str(donor), donor_molecules, read_references(donor_descriptors)
        )
    values, conversions = calibrate_descriptors(
        devices, candidate_molecules, read_references(acceptor_descriptors)
    )
    conversions += resolved_donor.conversions
    calibration_status = _check_calibration(conversions, uncalibrated)
    print_message(f"The donor is {resolved_donor.origin}.")
    for conversion in conversions:
        print_message(f"{'UNCALIBRATED' if conversion.failure_reason else 'Calibrated'} {conversion}.")

    table = values.rename(columns=get_descriptor_quantity).assign(calibration=calibration_status)
    table["id"] = [row.id for row in candidate_molecules.rows]
    table["smiles"] = [row.smiles for row in candidate_molecules.rows]
    table["family"] = [
        smiles and match_fragment_family(smiles, fragments, row.extra)
        for smiles, row in zip(candidate_molecules.smiles, candidate_molecules.rows, strict=True)
    ]
    smiles = pandas.Series(candidate_molecules.smiles)
    masks_by_reason = {
        "the donor": smiles == resolved_donor.smiles,
        "in the device table": smiles.isin(devices.rows["acceptor_smiles"]) & (not keep_known),
        "in a known family": (table["family"] != "") & (not keep_known),
        f"LUMO above {max_lumo:g} eV": max_lumo < math.inf and values[_LUMO_DESCRIPTOR] > max_lumo,
        f"sum_f below {min_sum_f:g}": min_sum_f > 0 and values[_SUM_F_DESCRIPTOR] < min_sum_f,
        "a repeat of an earlier row": smiles.where(values.notna().all(axis=1)).duplicated(),
    }
    table["left_out"] = _find_exclusion_reasons(candidate_molecules, masks_by_reason)
    acceptors = values.assign(acceptor=smiles)[table["left_out"] == ""]
    predictions = _predict_candidates(
        model, resolved_donor, acceptors, is_calibrated=calibration_status != "uncalibrated"
    )
    leading_columns = ["rank", "id", "smiles", *predictions.columns.drop(["rank", "outside_range"])]
    table = (
        table.join(predictions)
        .fillna({"outside_range": "", OUT_OF_DOMAIN: "", "above_median": ""})
        .astype({"rank": "Int64"})
    )
    table = table[[*leading_columns, *map(get_descriptor_quantity, acceptor_descriptors), *_TRAILING_COLUMNS]]
    table = join_input_columns(table, candidate_molecules.rows).sort_values(
        "rank", kind="stable", ignore_index=True
    )
    if output is not None:
        write_table(table, Path(output), keep_backup=not overwrite)
    return table


def _select_donor_descriptors(descriptors: Sequence[str]) -> list[str]:
    if unprefixed_names := [name for name in descriptors if not get_descriptor_side(name)]:
        raise InputError(
            f"the model's descriptor '{unprefixed_names[0]}' is neither the donor's nor the acceptor's; "
            "name its column donor_NAME or acceptor_NAME, and train again"
        )
    return [name for name in descriptors if get_descriptor_side(name) == "donor"]


def _find_exclusion_reasons(
    candidates: ComputedMolecules, masks_by_reason: dict[str, "pandas.Series | bool"]
) -> pandas.Series:
    """Return for each row its first error, or else the first reason whose mask selects it, or ''."""
    errors_by_row = zip(candidates.row_errors, *candidates.value_errors.T.to_numpy(), strict=True)
    reasons = pandas.Series([next(filter(None, errors), "") for errors in errors_by_row])
    for reason, mask in masks_by_reason.items():
        reasons[(reasons == "") & mask] = reason
    return reasons


def _check_calibration(conversions: Sequence[LevelConversion], allow_uncalibrated: bool) -> str:
    """Return the value of the `calibration` column. A failed conversion raises, unless it is allowed."""
    failed_conversions = [conversion for conversion in conversions if conversion.failure_reason]
    if failed_conversions and not allow_uncalibrated:
        raise InputError(
            "these descriptors may be from another protocol than the model's, and cannot be calibrated:\n"
            + "".join(f"  {conversion}\n" for conversion in failed_conversions)
            + f"Compute at least {MIN_SHARED_MOLECULE_COUNT} molecules that the device table lists by "
            "SMILES, with the candidates or in --reference. "
            "If the method is the same, give both tables the same "
            "level_of_theory column. --uncalibrated uses the unconverted values, and marks every row"
        )
    return "uncalibrated" if failed_conversions else "calibrated" if conversions else "same level"


def _predict_candidates(
    model: PairModel, donor: Donor, acceptors: pandas.DataFrame, is_calibrated: bool
) -> pandas.DataFrame:
    X = acceptors.assign(**donor.feature_values)
    devices = model.devices
    y_pred = model.regressor.predict(X) if len(X) else np.empty(0)
    # The model's residuals do not apply to uncalibrated descriptors.
    low, high = model.margins if is_calibrated else (np.nan, np.nan)
    table = pandas.DataFrame(
        {
            f"{devices.target}_{suffix}": y_pred + margin
            for suffix, margin in [("pred", 0), ("low", low), ("high", high)]
        },
        index=X.index,
    )
    table["rank"] = table.iloc[:, 0].rank(method="first", ascending=False)
    table["above_median"] = np.where(y_pred > np.median(devices.y), "yes", "no").astype(object)
    train_descriptors = devices.rows[model.regressor.descriptors_]
    is_out_of_range = (X[train_descriptors.columns] < train_descriptors.min()) | (
        X[train_descriptors.columns] > train_descriptors.max()
    )
    out_of_range_names = [";".join(train_descriptors.columns[row]) for row in is_out_of_range.to_numpy(bool)]
    # A donor of the device table may have no SMILES, and is inside the domain in any case.
    donor_violations = find_structural_violations(devices, "donor", [donor.smiles])[0] if donor.smiles else []
    acceptor_violations = find_structural_violations(devices, "acceptor", list(acceptors["acceptor"]))
    descriptor_violations = [
        [f"descriptors: {joined_names.replace(';', ', ')} out of range"] * bool(joined_names)
        for joined_names in out_of_range_names
    ]
    violations = [
        "; ".join([*acceptor_entries, *donor_violations, *descriptor_entries])
        for acceptor_entries, descriptor_entries in zip(
            acceptor_violations, descriptor_violations, strict=True
        )
    ]
    table[OUT_OF_DOMAIN] = np.array(violations, object)
    return table.assign(outside_range=np.array(out_of_range_names, object))
