"""The donor to pair candidates with: a row of the device table, or a computed molecule."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qcflow.errors import InputError
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.pairs.devices import Devices
from qcflow.ml.pairs.levels import LevelConversion, calibrate_descriptors
from qcflow.ml.pairs.molecules import ComputedMolecules
from qcflow.molecules.readers.headers import is_same_heading


@dataclass(frozen=True)
class Donor:
    """A resolved donor.

    `feature_values` holds its columns of X: its descriptors, and as `donor` its bits or SMILES.
    """

    origin: str
    smiles: str
    feature_values: dict[str, float | str]
    conversions: list[LevelConversion] = field(default_factory=list)


def find_device_donor(devices: Devices, requested_donor: str, descriptors: Sequence[str]) -> Donor | None:
    """Find a donor by `donor_id`, SMILES or `line:N`, in the first matching device; None if none matches."""
    rows = devices.rows
    indices = _find_matching_indices(requested_donor, list(rows["donor_id"]), list(rows["donor_smiles"]))
    indices = indices or [
        index for index, line in enumerate(rows["line"]) if requested_donor == f"line:{line}"
    ]
    if not indices:
        return None
    row = rows.iloc[indices[0]]
    feature_values = {name: row[name] for name in ("donor", *descriptors)}
    return Donor(f"line {row['line']} of the device table", row["donor_smiles"], feature_values)


def build_computed_donor(
    devices: Devices,
    requested_donor: str,
    molecules: ComputedMolecules,
    references: Sequence[ComputedMolecules],
) -> Donor:
    index = find_donor_index(requested_donor, molecules)
    if error := next(filter(None, molecules.value_errors.iloc[index]), "") or molecules.row_errors[index]:
        raise InputError(f"the donor '{requested_donor}' in {molecules.source_name} cannot be used: {error}")
    values, conversions = calibrate_descriptors(devices, molecules, references)
    smiles = molecules.smiles[index]
    return Donor(
        f"from {molecules.source_name}", smiles, {"donor": smiles, **values.iloc[index]}, conversions
    )


def find_donor_index(requested_donor: str, molecules: ComputedMolecules) -> int:
    indices = _find_matching_indices(requested_donor, [row.id for row in molecules.rows], molecules.smiles)
    if not indices:
        raise InputError(
            f"no donor '{requested_donor}' in {molecules.source_name}. "
            "Give a donor_id, a donor_smiles or line:N of the device table, "
            "or the id or SMILES of a molecule among the candidates or in --donors"
        )
    return indices[0]


def _find_matching_indices(requested_donor: str, ids: Sequence[str], smiles: Sequence[str]) -> list[int]:
    canonical_smiles, _ = try_canonicalize_smiles(requested_donor)
    id_match_indices = [
        index for index, row_id in enumerate(ids) if row_id and is_same_heading(row_id, requested_donor)
    ]
    if len({smiles[index] for index in id_match_indices}) > 1:
        raise InputError(
            f"several molecules have the id '{requested_donor}'; give the donor's SMILES instead"
        )
    return id_match_indices or [
        index for index, row_smiles in enumerate(smiles) if row_smiles and row_smiles == canonical_smiles
    ]
