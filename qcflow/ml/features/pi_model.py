"""A π-electron model of a molecule and its ions, computed from the graph in about a millisecond.

Bond lengths follow bond orders (Su-Schrieffer-Heeger). Without electron repulsion this is Hückel theory;
with it, Pariser-Parr-Pople. The results are ML features, not predictions.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dsyevd

from qcflow.ml.features.graph import MolecularGraph

# Hückel h (site energy) and k (coupling to carbon), keyed by atomic number and π electron count.
# They are close to the textbook values, with lone pairs raised to match DFT.
_HUCKEL_PARAMETERS = {
    (5, 0): (-0.45, 0.73),
    (6, 0): (0.0, 1.0),
    (6, 1): (0.0, 1.0),
    (7, 1): (0.45, 1.05),
    (7, 2): (0.9, 0.9),
    (8, 1): (0.8, 1.15),
    (8, 2): (1.5, 0.75),
    (9, 2): (2.71, 0.55),
    (14, 1): (0.0, 0.75),
    (15, 1): (0.19, 0.77),
    (15, 2): (1.0, 0.5),
    (16, 1): (0.0, 0.7),
    (16, 2): (1.11, 0.66),
    (17, 2): (1.8, 0.45),
    (34, 1): (-0.1, 0.65),
    (34, 2): (1.0, 0.58),
    (35, 2): (1.5, 0.4),
    (52, 2): (0.8, 0.5),
    (53, 2): (1.2, 0.35),
}
# A saturated atom contributes weakly, by hyperconjugation; a sulfone or phosphine oxide is an acceptor.
_DEFAULT_HUCKEL_PARAMETERS = {0: (-1.6, 0.5), 1: (0.2, 0.7), 2: (2.0, 0.6)}
_BETA_EV = 2.4
_ON_SITE_REPULSION_EV = 11.0
_COULOMB_EV_ANGSTROM = 14.4
# The relative increase of the coupling per unit of π bond order above benzene's 2/3.
_BOND_ORDER_COUPLING = 0.2
_NEUTRAL_SCF_CYCLE_COUNT = 7
_ION_SCF_CYCLE_COUNT = 5


@dataclass(frozen=True)
class DensityChange:
    """The change in π density per heavy atom, and in order per bond, on adding or removing an electron."""

    density: np.ndarray
    bond_order: np.ndarray


class PiModel:
    """The SCF solution of the neutral molecule. `repulsion_scale` (0 to 1) scales the electron repulsion."""

    def __init__(self, graph: MolecularGraph, repulsion_scale: float, is_planar: bool = False) -> None:
        self.graph = graph
        self.repulsion_scale = repulsion_scale
        self.electron_counts, is_pi_bond = _count_pi_electrons(graph)
        sites = zip(graph.atomic_numbers.tolist(), self.electron_counts.tolist(), strict=True)
        h, k = np.array(
            [_HUCKEL_PARAMETERS.get(site, _DEFAULT_HUCKEL_PARAMETERS[site[1]]) for site in sites]
        ).T
        h = h + 0.8 * graph.formal_charges
        self._site_energy = -_BETA_EV * (1 + 0.55 * repulsion_scale) * (h + _compute_inductive_shifts(graph))
        self._coupling = (
            -_BETA_EV
            * k[graph.begin_indices]
            * k[graph.end_indices]
            * (1.0 if is_planar else np.cos(graph.estimated_dihedrals))
        )
        self._coupling *= np.where(graph.kekule_orders == 3, 1.12, 1.0)
        distances_angstrom = np.where(graph.distances > 0, 1.1 * graph.distances + 0.3, 0.0)
        ohno_radius = _COULOMB_EV_ANGSTROM / _ON_SITE_REPULSION_EV
        self._gamma = repulsion_scale * _COULOMB_EV_ANGSTROM / np.hypot(distances_angstrom, ohno_radius)
        self.occupied_count = int(self.electron_counts.sum()) // 2

        dm = np.diag(self.electron_counts / 2)
        initial_bond_dm = np.where(graph.is_aromatic_bond, 0.27 + 0.08 * is_pi_bond, 0.15 + 0.3 * is_pi_bond)
        dm[graph.end_indices, graph.begin_indices] = initial_bond_dm
        dm[graph.begin_indices, graph.end_indices] = initial_bond_dm
        for _ in range(_NEUTRAL_SCF_CYCLE_COUNT):
            self.mo_energy, self.mo_coeff = _diagonalize_fock(
                self._build_fock(dm, dm, self._get_bond_orders(2 * dm))
            )
            dm = 0.15 * dm + 0.85 * _build_density_matrix(self.mo_coeff, self.occupied_count)
        self._spin_dm = dm
        self.bond_order = self._get_bond_orders(2 * dm)

    def get_frontier_orbitals(self, charge: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `mo_energy` and `mo_coeff` from the HOMO down if `charge` > 0, else from the LUMO up."""
        orbital_indices = (
            np.arange(self.occupied_count)[::-1]
            if charge > 0
            else np.arange(self.occupied_count, self.graph.atom_count)
        )
        return self.mo_energy[orbital_indices], self.mo_coeff[:, orbital_indices]

    def compute_frozen_change(self, charge: int, smearing_ev: float) -> DensityChange:
        """Compute the frozen-orbital change. `smearing_ev` spreads it over nearly degenerate orbitals."""
        mo_energy, mo_coeff = self.get_frontier_orbitals(charge)
        weights = np.exp(-np.abs(mo_energy - mo_energy[:1]) / smearing_ev)
        frontier_dm = (mo_coeff * (weights / weights.sum())) @ mo_coeff.T
        return DensityChange(frontier_dm.diagonal(), -charge * self._get_bond_orders(frontier_dm))

    def compute_relaxed_change(self, charge: int) -> DensityChange:
        """Compute the change after orbital and bond-length relaxation, which may localise the charge."""
        mo_energy, mo_coeff = self.get_frontier_orbitals(charge)
        if not len(mo_energy):
            return self.compute_frozen_change(charge, 1.0)
        # `active_dm` is the density matrix of the spin that gains or loses the electron.
        active_dm = self._spin_dm - charge * np.outer(mo_coeff[:, 0], mo_coeff[:, 0])
        passive_dm = self._spin_dm
        for _ in range(_ION_SCF_CYCLE_COUNT):
            bond_orders = self._get_bond_orders(active_dm + passive_dm)
            new_dms = [
                _build_density_matrix(
                    _diagonalize_fock(self._build_fock(same_spin_dm, opposite_spin_dm, bond_orders))[1],
                    occupied_count,
                )
                for same_spin_dm, opposite_spin_dm, occupied_count in [
                    (active_dm, passive_dm, self.occupied_count - charge),
                    (passive_dm, active_dm, self.occupied_count),
                ]
            ]
            active_dm = 0.3 * active_dm + 0.7 * new_dms[0]
            passive_dm = 0.3 * passive_dm + 0.7 * new_dms[1]
        dm_change = active_dm + passive_dm - 2 * self._spin_dm
        return DensityChange(np.abs(dm_change.diagonal()), self._get_bond_orders(dm_change))

    @cached_property
    def gap(self) -> float:
        has_gap = 0 < self.occupied_count < self.graph.atom_count
        return (
            float(self.mo_energy[self.occupied_count] - self.mo_energy[self.occupied_count - 1])
            if has_gap
            else np.nan
        )

    def _get_bond_orders(self, dm: np.ndarray) -> np.ndarray:
        return dm[self.graph.begin_indices, self.graph.end_indices]

    def _build_fock(
        self, same_spin_dm: np.ndarray, opposite_spin_dm: np.ndarray, bond_orders: np.ndarray
    ) -> np.ndarray:
        # 50% exchange, as in a hybrid functional: full exchange breaks spin symmetry too easily.
        fock = -0.5 * self._gamma * (same_spin_dm - np.diag(self.electron_counts / 2))
        excess_electrons = same_spin_dm.diagonal() + opposite_spin_dm.diagonal() - self.electron_counts
        fock.flat[:: self.graph.atom_count + 1] += self._site_energy + 0.75 * self._gamma @ excess_electrons
        coupling = self._coupling * (1 + _BOND_ORDER_COUPLING * (bond_orders - 2 / 3))
        fock[self.graph.begin_indices, self.graph.end_indices] += coupling
        fock[self.graph.end_indices, self.graph.begin_indices] += coupling
        return fock


def _count_pi_electrons(graph: MolecularGraph) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's π electron count, and a mask of the π bonds in the Kekulé structure."""
    is_hypervalent = (graph.atomic_numbers > 10) & (graph.degrees > 2) & graph.is_unsaturated
    has_empty_orbital = (
        is_hypervalent
        | (graph.atomic_numbers == 5)
        | (graph.atomic_numbers == 14)
        | ((graph.atomic_numbers == 6) & (graph.formal_charges > 0))
    )
    electron_counts = np.where(has_empty_orbital, 0, 2)
    is_pi_bond = np.zeros(len(graph.begin_indices), bool)
    multiple_bonds = np.flatnonzero(graph.kekule_orders > 1)
    # Only one π bond of a cumulene lies in the modelled plane: take the one with the higher atom degrees.
    degree_sums = (
        graph.degrees[graph.begin_indices[multiple_bonds]] + graph.degrees[graph.end_indices[multiple_bonds]]
    )
    for bond in multiple_bonds[np.argsort(-degree_sums, kind="stable")]:
        begin = graph.begin_indices[bond]
        end = graph.end_indices[bond]
        if (
            electron_counts[begin] != 1
            and electron_counts[end] != 1
            and not (is_hypervalent[begin] or is_hypervalent[end])
        ):
            electron_counts[begin] = electron_counts[end] = 1
            is_pi_bond[bond] = True
    return electron_counts, is_pi_bond


def _compute_inductive_shifts(graph: MolecularGraph) -> np.ndarray:
    """Compute each site's inductive shift from all polar σ bonds. It distinguishes similar rings."""
    atomic_numbers = graph.atomic_numbers
    inductive_strengths = np.select(
        [
            np.isin(atomic_numbers, (7, 8)) & graph.is_unsaturated,
            np.isin(atomic_numbers, (9, 17, 35, 53)),
            atomic_numbers == 16,
            (atomic_numbers == 6) & ~graph.is_unsaturated,
        ],
        [0.15, 0.12, 0.06, -0.02],
    )
    return (1 / (1 + graph.distances)) @ inductive_strengths


def _diagonalize_fock(fock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mo_energy, mo_coeff, _ = dsyevd(fock)
    return mo_energy, mo_coeff


def _build_density_matrix(mo_coeff: np.ndarray, occupied_count: int) -> np.ndarray:
    return mo_coeff[:, :occupied_count] @ mo_coeff[:, :occupied_count].T
