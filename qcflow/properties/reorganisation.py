"""The four-point energies of each charge carrier, with their columns and flags."""

from collections.abc import Iterator
from typing import NamedTuple

from qcflow.properties.column_types import Columns
from qcflow.properties.flags import iter_minimum_flags
from qcflow.recipe import CARRIER_CHARGES, Carrier
from qcflow.record import SAME_STATE_OVERLAP, Ion, Neutral, Record
from qcflow.units import HARTREE_EV

RELATIVE_COST = 0.35  # of one carrier

FLAG_SUFFIXES: dict[Carrier, str] = {"hole": "_h", "electron": "_e"}


class ColumnPrefixes(NamedTuple):
    reorganisation: str
    ion_energy: str


COLUMN_PREFIXES: dict[Carrier, ColumnPrefixes] = {
    "hole": ColumnPrefixes("lambda_h", "ip_"),
    "electron": ColumnPrefixes("lambda_e", "ea_"),
}

_MAX_S_SQUARED = 0.85
_MIN_RELAXATION_ENERGY_EV = -0.002
_DIFFERENT_LAMBDA_EV = 0.01
_DIFFERENT_LAMBDA_FRACTION = 0.03
_LARGE_TWIST_DEG = 30.0
_LARGE_RMSD_ANGSTROM = 0.5


class FourPointEnergies(NamedTuple):
    """Energy differences in eV. `vertical_ev` and `adiabatic_ev` are ion energy minus neutral energy."""

    ion_relaxation_ev: float
    neutral_relaxation_ev: float
    vertical_ev: float
    adiabatic_ev: float

    @property
    def reorganisation_ev(self) -> float:
        return self.ion_relaxation_ev + self.neutral_relaxation_ev


def get_neutral_energy_eh(neutral: Neutral, ion: Ion) -> float:
    """Return the energy of the neutral minimum, computed with the same numerics as `ion`."""
    return neutral.state.energy_eh if ion.ground_energy_eh is None else ion.ground_energy_eh


def compute_four_point_energies(neutral: Neutral, ion: Ion) -> FourPointEnergies:
    neutral_energy_eh = get_neutral_energy_eh(neutral, ion)
    return FourPointEnergies(
        ion_relaxation_ev=(ion.vertical.energy_eh - ion.state.energy_eh) * HARTREE_EV,
        neutral_relaxation_ev=(ion.neutral.energy_eh - neutral_energy_eh) * HARTREE_EV,
        vertical_ev=(ion.vertical.energy_eh - neutral_energy_eh) * HARTREE_EV,
        adiabatic_ev=(ion.state.energy_eh - neutral_energy_eh) * HARTREE_EV,
    )


def build_carrier_columns(record: Record | None, carrier: Carrier) -> Columns:
    prefixes = COLUMN_PREFIXES[carrier]
    column_names = [
        f"{prefixes.reorganisation}_ev",
        f"{prefixes.reorganisation}_ion_ev",
        f"{prefixes.reorganisation}_neutral_ev",
        f"{prefixes.ion_energy}vertical_ev",
        f"{prefixes.ion_energy}adiabatic_ev",
    ]
    if not (record and record.neutral and carrier in record.ions):
        return dict.fromkeys(column_names)
    energies = compute_four_point_energies(record.neutral, record.ions[carrier])
    charge = CARRIER_CHARGES[carrier]
    values = [
        energies.reorganisation_ev,
        energies.ion_relaxation_ev,
        energies.neutral_relaxation_ev,
        charge * energies.vertical_ev,
        charge * energies.adiabatic_ev,
    ]
    return dict(zip(column_names, values, strict=True))


def list_carrier_flags(record: Record, carrier: Carrier) -> list[str]:
    if record.neutral is None:
        return []
    ion = record.ions[carrier]
    flags = [flag + FLAG_SUFFIXES[carrier] for flag in _iter_ion_flags(record, record.neutral, ion)]
    if carrier == "electron" and compute_four_point_energies(record.neutral, ion).vertical_ev > 0:
        flags.append("unbound_anion")
    return flags


def _iter_ion_flags(record: Record, neutral: Neutral, ion: Ion) -> Iterator[str]:
    energies = compute_four_point_energies(neutral, ion)
    is_scf_repaired = any(state.scf_repairs for state in (ion.state, ion.vertical, ion.neutral))
    yield from iter_minimum_flags(ion, is_scf_repaired)
    checks = {
        "spin_contamination": max(ion.state.s_squared, ion.vertical.s_squared) > _MAX_S_SQUARED,
        "negative_half": min(energies.ion_relaxation_ev, energies.neutral_relaxation_ev)
        < _MIN_RELAXATION_ENERGY_EV,
        "bond_stretched": _has_stretched_bond(record, neutral, ion),
        "higher_conformer": ion.lower_neutral_energy_eh is not None,
        "ambiguous_minimum": _has_ambiguous_minimum(ion, energies.reorganisation_ev),
        "state_changed": ion.orbital_overlap < SAME_STATE_OVERLAP,
        "large_twist": ion.largest_twist_deg > _LARGE_TWIST_DEG,
        "large_rmsd": ion.rmsd_angstrom > _LARGE_RMSD_ANGSTROM,
    }
    yield from (flag for flag, is_raised in checks.items() if is_raised)


def _has_ambiguous_minimum(ion: Ion, lambda_ev: float) -> bool:
    """Return whether another minimum of similar energy gives a λ that differs from `lambda_ev`."""
    gap_eh = ion.neutral.energy_eh - ion.state.energy_eh  # the part of λ that depends on the ion's geometry
    threshold_ev = max(_DIFFERENT_LAMBDA_EV, _DIFFERENT_LAMBDA_FRACTION * lambda_ev)
    return any(
        abs(other_minimum.neutral_energy_eh - other_minimum.energy_eh - gap_eh) * HARTREE_EV > threshold_ev
        for other_minimum in ion.other_minima
    )


def _has_stretched_bond(record: Record, neutral: Neutral, ion: Ion) -> bool:
    """Return whether `ion` has a stretched bond, as when a σ* electron weakens a C-Cl or C-Se bond."""
    # Deferred imports keep `qcflow status` fast.
    import numpy as np

    from qcflow.geometry.connectivity import has_stretched_bond

    neutral_positions = np.reshape(neutral.positions_angstrom, (-1, 3))
    ion_positions = np.reshape(ion.positions_angstrom, (-1, 3))
    return has_stretched_bond(record.get_atomic_numbers(), neutral_positions, ion_positions)
