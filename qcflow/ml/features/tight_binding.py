"""The `xtb` block: GFN2-xTB single points of the three charge states, and the four-point λ from xTB."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from qcflow.engines.xtb import XtbCalculator
from qcflow.ml.features.molecule import MoleculeFeatureBuilder
from qcflow.ml.features.pi_model import DensityChange
from qcflow.molecules.embed import embed_molecule
from qcflow.recipe import CARRIER_CHARGES, Structure
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

# Far below xTB's error in λ, and needs half the steps of a tight optimization.
_ION_TOLERANCE_EH = 1e-5
_MAX_ION_STEPS = 40
_RESULT_KEYS = (
    "energy",
    "gradient",
    "charges",
    "bond-orders",
    "orbital-energies",
    "orbital-occupations",
    "dipole",
)

XtbResults = dict[str, Any]


@dataclass(frozen=True)
class XtbFourPointResults:
    """xTB results at the four points of λ, with the ions keyed by charge.

    Heavy atoms come first, in the order of the canonical SMILES.
    """

    neutral: XtbResults
    vertical_ions: dict[int, XtbResults]
    relaxed_ions: dict[int, XtbResults]
    neutral_at_ion: dict[int, XtbResults]


def compute_xtb_four_points(smiles: str) -> XtbFourPointResults:
    atoms = embed_molecule(smiles, Structure(conformers=1))
    neutral_positions = atoms.positions / BOHR_ANGSTROM
    neutral_calculator = XtbCalculator(atoms.numbers)
    points = XtbFourPointResults(_run_single_point(neutral_calculator, neutral_positions), {}, {}, {})
    for charge in CARRIER_CHARGES.values():
        ion_calculator = XtbCalculator(atoms.numbers, charge)
        points.vertical_ions[charge] = _run_single_point(ion_calculator, neutral_positions)
        ion_positions, _ = ion_calculator.optimize_geometry(
            neutral_positions, _ION_TOLERANCE_EH, _MAX_ION_STEPS
        )
        points.relaxed_ions[charge] = _run_single_point(ion_calculator, ion_positions)
        points.neutral_at_ion[charge] = _run_single_point(neutral_calculator, ion_positions)
    return points


def compute_xtb_descriptors(molecule: MoleculeFeatureBuilder) -> dict[str, float]:
    points = compute_xtb_four_points(molecule.smiles)
    neutral = points.neutral
    occupied_count = round(neutral["orbital-occupations"].sum() / 2)
    padded_energies = np.pad(neutral["orbital-energies"] * HARTREE_EV, 3, constant_values=np.nan)
    values = {
        "gap": padded_energies[occupied_count + 3] - padded_energies[occupied_count + 2],
        "dipole": np.linalg.norm(neutral["dipole"]),
    }
    nonplanarity = _compute_nonplanarity(molecule, neutral)
    values |= {"largest_twist": nonplanarity.max(initial=0), "total_twist": nonplanarity.sum()}
    for carrier, charge in CARRIER_CHARGES.items():
        frontier_energies = (
            padded_energies[occupied_count : occupied_count + 3][::-1]
            if charge > 0
            else padded_energies[occupied_count + 3 : occupied_count + 6]
        )
        carrier_values = {"level": frontier_energies[0]} | {
            f"to_level_{n + 1}": abs(frontier_energies[n] - frontier_energies[0]) for n in (1, 2)
        }
        carrier_values |= _compute_energy_descriptors(points, charge)
        carrier_values |= _compute_displacement_descriptors(molecule, points, charge)
        values |= {f"{carrier}_{name}": value for name, value in carrier_values.items()}
        for name, ion in (
            ("vertical", points.vertical_ions[charge]),
            ("relaxed", points.relaxed_ions[charge]),
        ):
            values |= molecule.site_weights.compute_change_descriptors(
                _compute_density_change(molecule, neutral, ion), f"{carrier}_{name}"
            )
    return values


def _compute_energy_descriptors(points: XtbFourPointResults, charge: int) -> dict[str, float]:
    ion_relaxation_ev = (
        points.vertical_ions[charge]["energy"] - points.relaxed_ions[charge]["energy"]
    ) * HARTREE_EV
    neutral_relaxation_ev = (points.neutral_at_ion[charge]["energy"] - points.neutral["energy"]) * HARTREE_EV
    force_norms = np.linalg.norm(
        points.vertical_ions[charge]["gradient"] - points.neutral["gradient"], axis=1
    )
    return {
        "lambda": ion_relaxation_ev + neutral_relaxation_ev,
        "log_lambda": np.log(max(ion_relaxation_ev + neutral_relaxation_ev, 0.01)),
        "ion_half": ion_relaxation_ev,
        "neutral_half": neutral_relaxation_ev,
        "half_imbalance": neutral_relaxation_ev - ion_relaxation_ev,
        "vertical_energy": (points.vertical_ions[charge]["energy"] - points.neutral["energy"]) * HARTREE_EV,
        "force": np.linalg.norm(force_norms),
        "largest_force": force_norms.max(),
        "dipole_change": np.linalg.norm(points.relaxed_ions[charge]["dipole"] - points.neutral["dipole"]),
    }


def _compute_displacement_descriptors(
    molecule: MoleculeFeatureBuilder, points: XtbFourPointResults, charge: int
) -> dict[str, float]:
    """Describe the heavy-atom displacement between the two minima by rotation-invariant quantities."""
    graph = molecule.graph
    ion = points.relaxed_ions[charge]
    neutral_positions, ion_positions = (
        state["positions"][: graph.atom_count] * BOHR_ANGSTROM for state in (points.neutral, ion)
    )
    distance_changes = cdist(ion_positions, ion_positions) - cdist(neutral_positions, neutral_positions)
    stretch = distance_changes[graph.begin_indices, graph.end_indices]
    nonplanarity_changes = _compute_nonplanarity(molecule, ion) - _compute_nonplanarity(
        molecule, points.neutral
    )
    stretch_by_bond_type = zip(
        molecule.site_weights.bond_type_names,
        np.sqrt(molecule.site_weights.bond_weights @ stretch**2),
        strict=True,
    )
    return {
        "largest_displacement": np.abs(distance_changes).max(),
        "mean_displacement": np.abs(distance_changes).mean(),
        "stretch": np.linalg.norm(stretch),
        "largest_lengthening": stretch.max(initial=0),
        "largest_shortening": -stretch.min(initial=0),
        "bend": np.linalg.norm(distance_changes[graph.distances == 2]),
        "torsion": np.linalg.norm(nonplanarity_changes),
        "flattening": -nonplanarity_changes.sum(),
    } | {f"stretch_in_{name}": value for name, value in stretch_by_bond_type}


def _compute_nonplanarity(molecule: MoleculeFeatureBuilder, state: XtbResults) -> np.ndarray:
    """Compute, for each bond, how far its atoms and their neighbours deviate from a plane, in Å."""
    graph = molecule.graph
    positions = state["positions"][: graph.atom_count] * BOHR_ANGSTROM
    neighbourhood_masks = (graph.distances[graph.begin_indices] <= 1) | (
        graph.distances[graph.end_indices] <= 1
    )
    fragments = [positions[mask] - positions[mask].mean(axis=0) for mask in neighbourhood_masks]
    return np.array(
        [
            np.linalg.svd(fragment, compute_uv=False)[-1] if len(fragment) > 3 else 0.0
            for fragment in fragments
        ]
    )


def _compute_density_change(
    molecule: MoleculeFeatureBuilder, neutral: XtbResults, ion: XtbResults
) -> DensityChange:
    graph = molecule.graph
    density = np.abs(ion["charges"] - neutral["charges"])[: graph.atom_count]
    order_changes = (ion["bond-orders"] - neutral["bond-orders"])[graph.begin_indices, graph.end_indices, 0]
    return DensityChange(density / density.sum(), order_changes)


def _run_single_point(calculator: XtbCalculator, positions: np.ndarray) -> XtbResults:
    results = calculator.compute_properties(positions)
    return {name: results[name] for name in _RESULT_KEYS} | {"positions": positions}
