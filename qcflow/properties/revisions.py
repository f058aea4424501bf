"""The protocol revisions, and which records of an earlier revision each of them can affect.

docs/architecture.md specifies when a change must add a revision.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from qcflow.errors import CalculationError
from qcflow.recipe import Recipe
from qcflow.record import Minimum, Record
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

if TYPE_CHECKING:
    import numpy as np
    from rdkit import Chem

_ELEMENTS_UP_TO_ARGON = frozenset("H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar".split())  # noqa: SIM905
# Between the datasets of revisions 2 and 3, values changed only for saddle depths of at least 35 meV and HOMO
# spacings of at most 0.32 eV.
_MIN_SADDLE_DEPTH_EV = 0.025
_MAX_HOMO_SPACING_EV = 0.45
_ELEMENTS_UP_TO_NEON = frozenset("H He Li Be B C N O F Ne".split())  # noqa: SIM905
# Lone pairs of N or O lie below this orbital energy, so a higher HOMO holds the hole.
_MAX_LONE_PAIR_EV = -6.0
_MAX_CANDIDATE_STATE_SPACING_EV = 0.9
# Above the `small_gap` threshold, only compact frontier orbitals put a triplet below the singlet.
_MAX_TRIPLET_ATOM_COUNT = 8
_MAX_TRIPLET_GAP_EV = 2.7
_MAX_TRIPLET_XTB_GAP_EV = 1.0
_MAX_DEGENERATE_SPACING_EV = 0.05


class Revision(NamedTuple):
    number: int
    reason: str
    # May read only the recipe fields that `Recipe.key` hashes: all recipes with one key share the record.
    can_affect: Callable[[Record, Recipe], bool]


def _is_affected_by_revision_2(record: Record, recipe: Recipe) -> bool:
    anion = record.ions.get("electron")
    return recipe.relaxation.curvature == "lowest-mode" and (
        (anion is not None and anion.planar)
        or any(
            minimum.saddle_energies_eh or minimum.on_saddle for minimum in record.get_geometries().values()
        )
    )


def _is_affected_by_revision_3(record: Record, recipe: Recipe) -> bool:
    return (
        _has_followed_deep_saddle(record)
        # Some records of version 0.2.0 predate its tighter SCF for nearly degenerate states.
        or (recipe.relaxation.curvature == "lowest-mode" and _has_nearly_degenerate_cation(record))
        or ("#" in record.computed_smiles and _has_failure(record, "optimisation", "scf", "crash"))
    )


def _is_affected_by_revision_4(record: Record, recipe: Recipe) -> bool:
    # Deferred, like the RDKit imports below, to keep `qcflow status` fast.
    from qcflow.engines.method import is_method_revised

    return (
        _has_truncated_core(record, recipe)
        or is_method_revised(recipe.method, _get_elements(record))
        or _has_failure(record, "reacted", "embedding", "scf")
        or _may_have_other_neutral(record, recipe)
        or _may_have_localized_charge(record, recipe)
        or _may_have_lower_triplet(record, recipe)
        or _may_have_delocalized_charge(record)
        or _has_followed_deep_saddle(record)
        or _has_followed_asymmetric_saddle(record)
        or (recipe.relaxation.curvature == "none" and _has_lost_symmetry(record))
    )


REVISIONS = (
    Revision(
        2,
        "The curvature check finds an anion's weak buckling, and follows the lowest imaginary mode.",
        _is_affected_by_revision_2,
    ),
    Revision(
        3,
        "A saddle point is left along up to three modes, the curvature check finds a cation's n/π mixing, "
        "and the relaxation of a bent alkyne converges.",
        _is_affected_by_revision_3,
    ),
    Revision(
        4,
        "A heavy atom's energy does not depend on orientation, a method has all terms of its name, "
        "the neutral's search covers macrocycles, chelates and rotors, and an ion's covers localised states.",
        _is_affected_by_revision_4,
    ),
)


def is_stale(record: Record, recipe: Recipe) -> bool:
    """Return whether the current revision may compute other values for `record`, or avoid its failures."""
    later_revisions = (revision for revision in REVISIONS if revision.number > record.protocol_revision)
    return any(revision.can_affect(record, recipe) for revision in later_revisions)


def _get_elements(record: Record) -> set[str]:
    # A record that holds only a crash has no symbols.
    return set(
        record.symbols or (atom.GetSymbol() for atom in _parse_molecule(record.computed_smiles).GetAtoms())
    )


@lru_cache(maxsize=1)  # several predicates inspect the same molecule in turn
def _parse_molecule(smiles: str) -> Chem.Mol:
    from qcflow.molecules.bonds import parse_smiles_with_hydrogens

    return parse_smiles_with_hydrogens(smiles)


def _get_orbital_energies_ev(record: Record) -> list[float]:
    """Return the orbital energies from HOMO-1 to LUMO+1, with NaN for a missing value."""
    energies_eh = record.neutral.frontier_orbitals_eh if record.neutral else [None] * 4
    return [math.nan if energy is None else energy * HARTREE_EV for energy in energies_eh]


def _get_orbital_spacings_ev(record: Record) -> dict[str, float]:
    """Return the spacing between each carrier's frontier orbital and the adjacent orbital."""
    homo_minus_1_ev, homo_ev, lumo_ev, lumo_plus_1_ev = _get_orbital_energies_ev(record)
    return {"hole": homo_ev - homo_minus_1_ev, "electron": lumo_plus_1_ev - lumo_ev}


def _get_positions_bohr(minimum: Minimum) -> np.ndarray:
    import numpy as np

    return np.array(minimum.positions_angstrom) / BOHR_ANGSTROM


def _has_default_functional(recipe: Recipe) -> bool:
    return recipe.method.functional == type(recipe.method)().functional


def _has_failure(record: Record, *causes: str) -> bool:
    return any(failure.cause in causes for failure in record.failures.values())


def _has_followed_deep_saddle(record: Record) -> bool:
    return any(
        (saddle_energy_eh - minimum.state.energy_eh) * HARTREE_EV > _MIN_SADDLE_DEPTH_EV
        for minimum in record.get_geometries().values()
        for saddle_energy_eh in minimum.saddle_energies_eh
    )


def _has_nearly_degenerate_cation(record: Record) -> bool:
    """Return whether a mirror plane may prevent an N or O lone pair from mixing with a nearby π level."""
    cation = record.ions.get("hole")
    if not (record.neutral and cation and cation.planar) or _get_elements(record).isdisjoint({"N", "O"}):
        return False
    homo_minus_1_ev, homo_ev = _get_orbital_energies_ev(record)[:2]
    return homo_ev - homo_minus_1_ev < _MAX_HOMO_SPACING_EV


def _has_truncated_core(record: Record, recipe: Recipe) -> bool:
    """Return whether the tuned grid may have truncated a core function.

    The default basis is known to be unaffected up to argon, and other bases only up to neon.
    """
    is_default_basis = recipe.method.basis == type(recipe.method)().basis
    unaffected_elements = _ELEMENTS_UP_TO_ARGON if is_default_basis else _ELEMENTS_UP_TO_NEON
    return recipe.method.engine == "tuned" and not _get_elements(record) <= unaffected_elements


def _may_have_other_neutral(record: Record, recipe: Recipe) -> bool:
    """Return whether the conformer and rotor searches may now select another neutral minimum."""
    from qcflow.molecules.embed import needs_extended_search
    from qcflow.molecules.rotors import find_rotors

    return bool(
        record.adoptions
        or needs_extended_search(_parse_molecule(record.computed_smiles))
        or (recipe.structure.conformers > 1 and find_rotors(_parse_molecule(record.computed_smiles)))
    )


def _may_have_localized_charge(record: Record, recipe: Recipe) -> bool:
    from rdkit import Chem

    homo_ev = _get_orbital_energies_ev(record)[1]
    spacings_ev = _get_orbital_spacings_ev(record)
    carriers = [carrier for carrier in record.ions if spacings_ev[carrier] < _MAX_CANDIDATE_STATE_SPACING_EV]
    if carriers and not _has_default_functional(recipe):
        from qcflow.engines.functionals import has_high_exact_exchange
        from qcflow.engines.method import resolve_method

        if has_high_exact_exchange(resolve_method(recipe.method).functional):
            return True
    if "hole" not in carriers or homo_ev > _MAX_LONE_PAIR_EV:
        return False
    # In the dataset of revision 3, which has no nitro group, states changed only at spacings up to 0.29 eV.
    pattern = "[OX1,#7X2]" if spacings_ev["hole"] < _MAX_HOMO_SPACING_EV else "[OX1]~[#7X3]"
    return _parse_molecule(record.computed_smiles).HasSubstructMatch(Chem.MolFromSmarts(pattern))


def _may_have_delocalized_charge(record: Record) -> bool:
    """Return whether symmetry may have confined the charge to one of two non-coplanar π systems."""
    if not (neutral := record.neutral):
        return False
    atoms = zip(record.symbols, neutral.positions_angstrom, strict=False)
    has_planar_skeleton = not any(z for symbol, (_, _, z) in atoms if symbol != "H")
    max_spacing_ev = _MAX_CANDIDATE_STATE_SPACING_EV if neutral.planar else _MAX_DEGENERATE_SPACING_EV
    spacings_ev = _get_orbital_spacings_ev(record)
    return not has_planar_skeleton and any(spacings_ev[carrier] < max_spacing_ev for carrier in record.ions)


def _may_have_lower_triplet(record: Record, recipe: Recipe) -> bool:
    _, homo_ev, lumo_ev, _ = _get_orbital_energies_ev(record)
    if len(record.symbols) <= _MAX_TRIPLET_ATOM_COUNT and lumo_ev - homo_ev < _MAX_TRIPLET_GAP_EV:
        return True
    if not record.neutral or _has_default_functional(recipe):
        return False
    from qcflow.engines.xtb import XtbCalculator

    # The thresholds on the DFT gap, that of `small_gap` too, do not carry over to other functionals.
    try:
        gap_eh = XtbCalculator(record.get_atomic_numbers()).compute_gap(_get_positions_bohr(record.neutral))
    except CalculationError:
        return False
    return gap_eh * HARTREE_EV < _MAX_TRIPLET_XTB_GAP_EV


def _has_followed_asymmetric_saddle(record: Record) -> bool:
    """Return whether a saddle point was followed in a molecule without a mirror plane.

    The two directions of its imaginary mode can then lead to different minima.
    """
    minima = record.get_geometries().values()
    return bool(
        record.neutral and not record.neutral.planar and any(minimum.saddle_energies_eh for minimum in minima)
    )


def _has_lost_symmetry(record: Record) -> bool:
    """Return whether an ion has fewer symmetry operations than the neutral."""
    from qcflow.geometry.symmetry import find_symmetry_operations

    operation_counts = [
        len(find_symmetry_operations(record.get_atomic_numbers(), _get_positions_bohr(minimum)))
        for minimum in record.get_geometries().values()
    ]
    return any(count < operation_counts[0] for count in operation_counts)
