"""Descriptors of the frontier orbitals, and of the density and bond-order changes on ionisation."""

import numpy as np

from qcflow.ml.features.graph import MolecularGraph
from qcflow.ml.features.pi_model import DensityChange, PiModel


class SiteWeights:
    """Weight matrices that sum a per-atom or per-bond quantity by type, with one row for each type."""

    def __init__(self, graph: MolecularGraph) -> None:
        atomic_numbers = graph.atomic_numbers
        is_unsaturated = graph.is_unsaturated
        is_aromatic = graph.is_aromatic > 0
        is_carbon = atomic_numbers == 6
        is_nitrogen = atomic_numbers == 7
        is_oxygen = atomic_numbers == 8
        adjacency = graph.distances == 1
        is_amine = is_nitrogen & ~is_unsaturated & ~is_aromatic
        is_acyl = is_carbon & (
            adjacency @ (is_unsaturated & (graph.degrees == 1) & np.isin(atomic_numbers, (8, 16)))
        )
        atom_masks = {
            "aromatic_c": is_carbon & is_aromatic,
            "vinyl_c": is_carbon & is_unsaturated & ~is_aromatic,
            "saturated_c": is_carbon & ~is_unsaturated,
            "amine_n": is_amine & ~(adjacency @ is_acyl),
            "amide_n": is_amine & (adjacency @ is_acyl),
            "nh2": is_amine & (graph.hydrogen_counts == 2),
            "alkyl_n": is_amine & (adjacency @ (is_carbon & ~is_unsaturated)),
            "pyrrole_n": is_nitrogen & is_aromatic & ~is_unsaturated,
            "pyridine_n": is_nitrogen & is_aromatic & is_unsaturated,
            "imine_n": is_nitrogen & ~is_aromatic & is_unsaturated,
            "carbonyl_o": is_oxygen & is_unsaturated,
            "ether_o": is_oxygen & ~is_unsaturated & (graph.hydrogen_counts == 0),
            "hydroxyl_o": is_oxygen & (graph.hydrogen_counts > 0),
            "chalcogen": np.isin(atomic_numbers, (16, 34, 52)) & (graph.degrees > 1),
            "thione_s": np.isin(atomic_numbers, (16, 34, 52)) & (graph.degrees == 1),
            "halogen": np.isin(atomic_numbers, (9, 17, 35, 53)),
            "heavy_halogen_c": adjacency @ np.isin(atomic_numbers, (17, 35, 53)),
            "five_ring": graph.ring_sizes == 5,
            "chain": graph.ring_sizes == 0,
            "fused": graph.sum_over_bonds(graph.is_ring_bond) > 2,
            "puckered_ring": (graph.ring_sizes > 0) & ~is_aromatic,
        }

        def select_bonds_between(first_mask: np.ndarray, second_mask: np.ndarray) -> np.ndarray:
            return (first_mask[graph.begin_indices] & second_mask[graph.end_indices]) | (
                first_mask[graph.end_indices] & second_mask[graph.begin_indices]
            )

        any_atom = np.ones(graph.atom_count, bool)
        is_single = graph.bond_types == 1
        is_rotatable = (
            is_single & ~graph.is_ring_bond & select_bonds_between(graph.degrees > 1, graph.degrees > 1)
        )
        bond_weights = {
            "aromatic": graph.is_aromatic_bond,
            "double": graph.bond_types == 2,
            "triple": graph.bond_types == 3,
            "ring_single": is_single & graph.is_ring_bond,
            "rotatable": is_rotatable,
            "twisted": np.sin(2 * graph.estimated_dihedrals),
            "crowded": np.sin(graph.estimated_dihedrals) ** 2,
            "amine": select_bonds_between(is_amine, any_atom),
            "c_n": select_bonds_between(is_carbon, is_nitrogen),
            "c_o": select_bonds_between(is_carbon, is_oxygen),
            "c_heavy": select_bonds_between(is_carbon, atomic_numbers > 10),
            "n_n": select_bonds_between(is_nitrogen, is_nitrogen),
            "hetero_hetero": select_bonds_between(~is_carbon, ~is_carbon),
        }
        self.atom_type_names = list(atom_masks)
        self.atom_weights = np.array(list(atom_masks.values()), float)
        self.bond_type_names = list(bond_weights)
        self.bond_weights = np.array(list(bond_weights.values()), float)
        self.distances = graph.distances

    def compute_change_descriptors(self, change: DensityChange, prefix: str) -> dict[str, float]:
        density = change.density
        order_change = change.bond_order
        strain = order_change**2
        values = {
            "strain": strain.sum(),
            "largest_bond_gain": order_change.max(initial=0),
            "largest_bond_loss": -order_change.min(initial=0),
            "total_bond_change": np.abs(order_change).sum(),
            "net_bond_change": order_change.sum(),
            "localisation": density @ density,
            "largest_density": density.max(),
            "spread": density @ self.distances @ density,
        }
        values |= zip(
            (f"density_on_{name}" for name in self.atom_type_names), self.atom_weights @ density, strict=True
        )
        values |= zip(
            (f"strain_in_{name}" for name in self.bond_type_names), self.bond_weights @ strain, strict=True
        )
        values |= zip(
            (f"change_in_{name}" for name in self.bond_type_names),
            self.bond_weights @ order_change,
            strict=True,
        )
        return {f"{prefix}_{name}": value for name, value in values.items()}


def compute_level_descriptors(model: PiModel, prefix: str) -> dict[str, float]:
    """Describe three orbitals on each side of the gap, since DFT may order close ones differently."""
    graph = model.graph
    values = {f"{prefix}_gap": model.gap}
    for charge, orbital_name in ((1, "homo"), (-1, "lumo")):
        mo_energy, mo_coeff = model.get_frontier_orbitals(charge)
        padded_energies = np.append(mo_energy[:3], [np.nan] * 3)
        values |= {f"{prefix}_{orbital_name}": padded_energies[0]}
        values |= {
            f"{prefix}_{orbital_name}_to_level_{n + 1}": abs(padded_energies[n] - padded_energies[0])
            for n in (1, 2)
        }
        strains = ((mo_coeff[graph.begin_indices, :3] * mo_coeff[graph.end_indices, :3]) ** 2).sum(axis=0)
        strains = np.append(strains, [np.nan] * 3)
        values |= {f"{prefix}_{orbital_name}_level_{n + 1}_strain": strains[n] for n in range(3)}
    return values
