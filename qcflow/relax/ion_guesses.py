"""Initial guesses for ion states that may lie below the state with the carrier in the frontier orbital."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qcflow.engines.base import Engine
from qcflow.engines.scf_result import ScfResult
from qcflow.units import HARTREE_EV

# Ionising a compact orbital takes more than its orbital energy, which can reorder states within this window.
_FRONTIER_WINDOW_EV = 0.9
_NEAR_DEGENERACY_TOLERANCE_EV = 0.05
_SYMMETRY_DEGENERACY_TOLERANCE_EV = 0.01
_MAX_DISJOINT_OVERLAP = 0.5
_MAX_CANONICAL_GUESSES = 3
_MAX_LOCALIZED_GUESSES = 4
_MIN_SAME_ORBITAL_OVERLAP = 0.9
_MIN_CANONICAL_OVERLAP = 0.97
_LONE_PAIR_ELEMENTS = (7, 8, 9)
_MIN_ATOM_WEIGHT = 0.4


def get_frontier_orbitals(neutral_state: ScfResult, charge: int) -> list[int]:
    """Return the indices of the orbitals that may hold the carrier, starting at the HOMO or LUMO."""
    energies_ev = neutral_state.mo_energy[0] * HARTREE_EV
    orbital_indices = (
        range(neutral_state.homo_index, -1, -1)
        if charge > 0
        else range(neutral_state.homo_index + 1, len(energies_ev))
    )
    return [
        index
        for index in orbital_indices
        if abs(energies_ev[index] - energies_ev[orbital_indices[0]]) < _FRONTIER_WINDOW_EV
    ]


def generate_ion_guesses(
    engine: Engine,
    neutral_state: ScfResult,
    charge: int,
    frontier_coeff: np.ndarray,
    carrier_orbital: np.ndarray,
) -> Iterator[ScfResult]:
    """Yield guesses with the carrier in orbitals other than `carrier_orbital`.

    `carrier_orbital` [ao] and `frontier_coeff` [ao, orbital], the orbitals of `get_frontier_orbitals`, are in
    the Löwdin basis. Localised guesses are included because a hole on one of two lone pairs can lie 0.16 eV
    below both canonical states, and no SCF reaches it from those.
    """
    orbital_indices = get_frontier_orbitals(neutral_state, charge)
    overlaps = carrier_orbital @ frontier_coeff
    for index in np.flatnonzero(np.abs(overlaps) < _MIN_SAME_ORBITAL_OVERLAP)[:_MAX_CANONICAL_GUESSES]:
        yield neutral_state.make_ion_guess(charge, orbital_indices[index])

    energy_offsets = np.abs(
        neutral_state.mo_energy[0, orbital_indices] - neutral_state.mo_energy[0, orbital_indices[0]]
    )
    # Mixtures of equal mean orbital energy are symmetry-equivalent, so only one is kept.
    mixtures_by_offset = {
        round(float(mixture**2 @ energy_offsets), 5): mixture
        for mixture in _generate_localized_mixtures(engine, neutral_state, frontier_coeff)
        if np.abs(mixture).max() < _MIN_CANONICAL_OVERLAP
        and abs(mixture @ overlaps) < _MIN_SAME_ORBITAL_OVERLAP
    }
    for mean_offset in sorted(mixtures_by_offset)[:_MAX_LOCALIZED_GUESSES]:
        yield _ionize_orbital_mixture(
            engine, neutral_state, charge, orbital_indices, mixtures_by_offset[mean_offset]
        )


def make_rotated_guess(
    engine: Engine, neutral_state: ScfResult, charge: int, carrier_orbital: np.ndarray
) -> ScfResult | None:
    """Return a guess with `carrier_orbital` rotated by 45° in a symmetry-degenerate frontier pair.

    Return None if the frontier orbital is not degenerate.
    """
    orbital_pair = get_frontier_orbitals(neutral_state, charge)[:2]
    if (
        len(orbital_pair) < 2
        or np.ptp(neutral_state.mo_energy[0, orbital_pair]) * HARTREE_EV > _SYMMETRY_DEGENERACY_TOLERANCE_EV
    ):
        return None
    first_overlap, second_overlap = (
        carrier_orbital @ engine.compute_lowdin_orbitals(neutral_state)[0][:, orbital_pair]
    )
    angle = np.arctan2(second_overlap, first_overlap) + np.pi / 4
    return _ionize_orbital_mixture(
        engine, neutral_state, charge, orbital_pair, np.array([np.cos(angle), np.sin(angle)])
    )


def _ionize_orbital_mixture(
    engine: Engine, neutral_state: ScfResult, charge: int, orbital_indices: list[int], mixture: np.ndarray
) -> ScfResult:
    mo_coeff = neutral_state.mo_coeff.copy()
    # The first column of the orthogonal matrix is the mixture.
    mo_coeff[0][:, orbital_indices] = mo_coeff[0][:, orbital_indices] @ np.linalg.svd(mixture[:, None])[0]
    return engine.drop_broken_mirror(
        replace(neutral_state, mo_coeff=mo_coeff).make_ion_guess(charge, orbital_indices[0])
    )


def needs_stability_analysis(
    engine: Engine, neutral_state: ScfResult, charge: int, frontier_coeff: np.ndarray
) -> bool:
    """Return whether the ion needs a stability analysis. At B3LYP's exact-exchange fraction, few do."""
    orbital_indices = get_frontier_orbitals(neutral_state, charge)
    energies_ev = neutral_state.mo_energy[0, orbital_indices] * HARTREE_EV
    ao_offsets = engine.get_ao_ranges()[:, 0]
    amplitudes = np.sqrt(np.add.reduceat(frontier_coeff**2, ao_offsets))  # [atom, orbital]
    is_planar = not neutral_state.positions[engine.atomic_numbers > 1, 2].any()
    return bool(
        # The eigensolver mixes a degenerate pair arbitrarily, and an SCF preserves that mixture.
        (np.abs(energies_ev[1:] - energies_ev[0]) < _NEAR_DEGENERACY_TOLERANCE_EV).any()
        # Delocalisation over both rings of a spiro compound gains 0.4 eV, but symmetry prevents it.
        or (not is_planar and (amplitudes[:, 0] @ amplitudes < _MAX_DISJOINT_OVERLAP).any())
        or engine.has_high_exact_exchange()
        or list(_generate_localized_mixtures(engine, neutral_state, frontier_coeff))
    )


def _generate_localized_mixtures(
    engine: Engine, neutral_state: ScfResult, frontier_coeff: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the mixtures of `frontier_coeff` columns localised on one N, O or F, without mirror images."""
    permutation = (
        neutral_state.mirror.permutation if neutral_state.mirror else range(len(engine.atomic_numbers))
    )
    for atom, (start, stop) in enumerate(engine.get_ao_ranges()):
        if engine.atomic_numbers[atom] in _LONE_PAIR_ELEMENTS and permutation[atom] >= atom:
            weights, mixtures = np.linalg.eigh(frontier_coeff[start:stop].T @ frontier_coeff[start:stop])
            yield from mixtures.T[weights > _MIN_ATOM_WEIGHT]
