"""The columns and flags of the neutral minimum."""

from qcflow.properties.column_types import Columns
from qcflow.properties.flags import iter_minimum_flags
from qcflow.recipe import Recipe
from qcflow.record import Neutral, Record
from qcflow.units import HARTREE_EV

RELATIVE_COST = 0.3

_SMALL_GAP_EV = 1.5


def build_neutral_columns(record: Record | None, recipe: Recipe) -> Columns:
    neutral = record.neutral if record else None
    return {
        **_build_orbital_columns(neutral),
        "dipole_debye": neutral.dipole_debye if neutral else None,
        "logp": record.logp if record else None,
    }


def list_molecule_flags(record: Record) -> list[str]:
    """List the flags of the whole molecule, which precede the flags of the parts."""
    neutral = record.neutral
    gap_ev = _build_orbital_columns(neutral)["gap_ev"]
    checks = {
        "trimmed": record.computed_smiles != record.smiles,
        "lower_neutral": record.adoptions > 0,
        "small_gap": gap_ev is not None and gap_ev < _SMALL_GAP_EV,
        "triplet_below_singlet": neutral is not None and _has_lower_triplet(neutral),
    }
    return [flag for flag, is_raised in checks.items() if is_raised]


def list_neutral_flags(record: Record) -> list[str]:
    neutral = record.neutral
    return list(iter_minimum_flags(neutral, bool(neutral.state.scf_repairs))) if neutral else []


def _has_lower_triplet(neutral: Neutral) -> bool:
    return neutral.triplet_energy_eh is not None and neutral.triplet_energy_eh < neutral.state.energy_eh


def _build_orbital_columns(neutral: Neutral | None) -> dict[str, float | None]:
    energies_eh = neutral.frontier_orbitals_eh if neutral else [None] * 4
    homo_minus_1_ev, homo_ev, lumo_ev, lumo_plus_1_ev = (
        None if energy is None else energy * HARTREE_EV for energy in energies_eh
    )
    return {
        "homo_ev": homo_ev,
        "lumo_ev": lumo_ev,
        "gap_ev": None if homo_ev is None or lumo_ev is None else lumo_ev - homo_ev,
        "homo_minus_1_ev": homo_minus_1_ev,
        "lumo_plus_1_ev": lumo_plus_1_ev,
    }
