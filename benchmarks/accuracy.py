"""Accuracy checks of the default recipe. Each check prints one table.

python benchmarks/accuracy.py CHECK [SMILES ...]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas
from pyscf import dft, gto
from rdkit import Chem
from scipy.spatial.transform import Rotation

from qcflow.engines.base import Engine
from qcflow.engines.pyscf_engine import PyscfEngine
from qcflow.engines.registry import make_engine
from qcflow.engines.scf_result import ScfResult
from qcflow.geometry.symmetry import MirrorPlane, find_mirror_plane
from qcflow.molecules.bonds import get_atomic_numbers, parse_smiles_with_hydrogens
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.properties.reorganisation import compute_four_point_energies
from qcflow.recipe import CARRIER_CHARGES, load_recipe
from qcflow.record import Ion, Minimum, Neutral
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.curvature import compute_frequencies
from qcflow.relax.optimizer import StationaryPoint, relax_geometry
from qcflow.relax.states import ENERGY_SCF_TOLERANCE, find_lowest_state
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV
from qcflow.workflow.molecule import compute_molecule
from qcflow.workflow.steps import CalculationContext, optimize_ion, optimize_neutral

DEFAULT_MOLECULES = {
    "elements": ["B1C=CC=CN1", "C1=C[SiH2]C=C1", "O=C1C=C(Br)C(=O)O1", "O=C1C=C(I)C(=O)O1", "c1cc[te]c1"],
    "orientation": [
        *("c1cc[se]c1", "Brc1cccs1", "C1=C[GeH2]C=C1", "C1=C[SnH2]C=C1", "c1cc[te]c1", "Ic1cccs1"),
        "C=C[Zn]C=C",
    ],
    "same-minima": [
        "C1=Cc2cc3ccc(cc4nc(cc5ccc(cc1n2)[nH]5)C=C4)[nH]3",
        "C1=Cc2cc3ccc4cc5nc(cc6ccc(cc1n2)n6[Zn]n34)C=C5",
    ],
    "flexible": ["N#Cc1ccc(cc1)-c1ccc(OC)s1"],
    "order": ["c1ccccc1", "c1cnccn1", "c1cc[se]c1", "C(#Cc1ccccc1)c1ccccc1"],
    "frequencies": [
        *("c1ccoc1", "c1cscn1", "c1cnsn1", "c1nncs1", "c1nncnn1", "O=C1C=CC(=O)O1"),
        *("Clc1cnccn1", "N#Cc1cccs1", "C=CC=O", "c1nc2scnc2s1"),
    ],
}


class ExactIntegralEngine(PyscfEngine):
    """PySCF with exact two-electron integrals instead of density fitting."""

    def _create_mean_field(self, mol: gto.Mole, mirror: MirrorPlane | None) -> dft.rks.KohnShamDFT:
        return dft.KS(mol, xc=self.method.functional)


def optimize_all_states(
    smiles: str, recipe_name: str = "lambda", shuffle_seed: int | None = None
) -> tuple[Engine, Neutral, list[Ion]]:
    """Return the engine and the optimised neutral and ions.

    With `shuffle_seed`, the atoms are permuted and the starting geometry is rotated and perturbed.
    """
    smiles = canonicalize_smiles(smiles)
    recipe = load_recipe(recipe_name)
    mol = parse_smiles_with_hydrogens(smiles)
    positions = embed_molecule(smiles).positions / BOHR_ANGSTROM
    if shuffle_seed is not None:
        rng = np.random.default_rng(shuffle_seed)
        permutation = rng.permutation(len(positions))
        mol = Chem.RenumberAtoms(mol, permutation.tolist())
        rotation = Rotation.random(random_state=shuffle_seed)
        positions = rotation.apply(positions[permutation]) + rng.normal(0, 0.003, positions.shape)
    context = CalculationContext(mol, make_engine(get_atomic_numbers(mol), recipe, Resources()), recipe)
    neutral, neutral_reference = optimize_neutral(context, positions, Checkpoint())
    ions = [optimize_ion(context, neutral_reference, carrier, Checkpoint()) for carrier in CARRIER_CHARGES]
    return context.engine, neutral, ions


def compute_lambdas(neutral: Neutral, ions: list[Ion]) -> np.ndarray:
    return np.array([compute_four_point_energies(neutral, ion).reorganisation_ev for ion in ions])


def reoptimize_minimum(engine: Engine, minimum: Minimum, charge: int) -> tuple[StationaryPoint, ScfResult]:
    """Return the stationary point that `engine` reaches from `minimum`, and the neutral SCF at `minimum`."""
    positions = np.array(minimum.positions_angstrom) / BOHR_ANGSTROM
    neutral_scf = engine.run_scf(positions, mirror=find_mirror_plane(engine.atomic_numbers, positions))
    initial_scf = find_lowest_state(engine, neutral_scf, charge) if charge else neutral_scf
    return relax_geometry(engine, initial_scf, 50, Checkpoint()), neutral_scf


def compare_with_reference_table(_molecules: list[str]) -> None:
    print("meV from the reference table: λh, λe, HOMO, LUMO")
    for row in pandas.read_csv(Path(__file__).parents[1] / "tests/data/lambda.csv").itertuples():
        stationary_lambda_e = row.lambda_e_ev if np.isnan(row.lambda_e_saddle_ev) else row.lambda_e_saddle_ev
        for recipe, lambda_e in (("lambda", row.lambda_e_ev), ("lambda-stationary", stationary_lambda_e)):
            _, neutral, ions = optimize_all_states(row.smiles, recipe)
            values_ev = [
                *compute_lambdas(neutral, ions),
                *np.multiply(neutral.frontier_orbitals_eh[1:3], HARTREE_EV),
            ]
            errors_ev = np.subtract(values_ev, [row.lambda_h_ev, lambda_e, row.homo_ev, row.lumo_ev])
            print(f"{row.name:<18}{recipe:<18}", (1000 * errors_ev).round(1), flush=True)


def compare_with_exact_integrals(molecules: list[str]) -> None:
    print("λh, λe in eV, and meV from PySCF with exact integrals, relaxed again from qcflow's minima")
    compare_reoptimized_lambdas(molecules, ExactIntegralEngine)


def compare_with_density_fitting(molecules: list[str]) -> None:
    print("λh, λe in eV, and meV from density-fitted PySCF, relaxed again from qcflow's minima")
    compare_reoptimized_lambdas(molecules, PyscfEngine)


def compare_reoptimized_lambdas(molecules: list[str], reference_engine_class: type[PyscfEngine]) -> None:
    recipe = load_recipe()
    for smiles in molecules:
        qcflow_engine, neutral, ions = optimize_all_states(smiles)
        engine = reference_engine_class(
            qcflow_engine.atomic_numbers, recipe.method, Resources(), recipe.limits
        )
        neutral_scf = reoptimize_minimum(engine, neutral, 0)[0].scf_result
        reference_lambdas_eh = []
        for charge, ion in zip(CARRIER_CHARGES.values(), ions, strict=True):
            ion_point, neutral_guess = reoptimize_minimum(engine, ion, charge)
            neutral_at_ion_geometry = engine.run_scf(ion_point.scf_result.positions, guess=neutral_guess)
            reference_lambdas_eh.append(
                find_lowest_state(engine, neutral_scf, charge).energy
                - ion_point.scf_result.energy
                + neutral_at_ion_geometry.energy
                - neutral_scf.energy
            )
        lambdas_ev = compute_lambdas(neutral, ions)
        errors_mev = 1000 * (lambdas_ev - np.multiply(reference_lambdas_eh, HARTREE_EV))
        print(f"{smiles:<24}", lambdas_ev.round(4), errors_mev.round(1), flush=True)


def compare_atom_orders(molecules: list[str]) -> None:
    print("λh, λe in eV, and their range in meV over the canonical start and two shuffled ones")
    for smiles in molecules:
        lambdas_ev = np.array(
            [compute_lambdas(*optimize_all_states(smiles, shuffle_seed=seed)[1:]) for seed in (None, 1, 2)]
        )
        print(
            f"{smiles:<24}", lambdas_ev[0].round(4), (1000 * np.ptp(lambdas_ev, axis=0)).round(1), flush=True
        )


def compare_orientations(molecules: list[str]) -> None:
    print("range of the neutral's energy in meV over seven random orientations")
    for smiles in molecules:
        atoms = embed_molecule(smiles)
        engine = make_engine(atoms.numbers, load_recipe(), Resources())
        rotations = Rotation.random(7, random_state=0).as_matrix()
        energies = [
            engine.run_scf(atoms.positions @ rotation / BOHR_ANGSTROM).energy for rotation in rotations
        ]
        print(f"{smiles:<24} {1000 * HARTREE_EV * np.ptp(energies):.2f}", flush=True)


def compare_at_same_minima(molecules: list[str]) -> None:
    """Cache the records in runs/accuracy. Stock PySCF starts each SCF from the tuned engine's orbitals."""
    print("λh in eV by lambda-stationary, and by PySCF with exact integrals at the same minima")
    recipe = load_recipe("lambda-stationary")
    resources = Resources(memory_mb=8000)
    for smiles in map(canonicalize_smiles, molecules):
        record = compute_molecule(RecordStore(Path("runs/accuracy"), recipe.key, smiles), recipe, resources)
        assert record.neutral is not None
        atomic_numbers = get_atomic_numbers(parse_smiles_with_hydrogens(smiles))
        tuned_engine = make_engine(atomic_numbers, recipe, resources)
        exact_engine = ExactIntegralEngine(atomic_numbers, recipe.method, resources, recipe.limits)
        ionisation_energies_ev = []
        for minimum in (record.neutral, record.ions["hole"]):
            positions = np.array(minimum.positions_angstrom) / BOHR_ANGSTROM
            neutral = tuned_engine.run_scf(positions, mirror=find_mirror_plane(atomic_numbers, positions))
            neutral_eh, cation_eh = (
                exact_engine.run_scf(
                    positions, guess.charge, guess=guess, tolerance=ENERGY_SCF_TOLERANCE
                ).energy
                for guess in (neutral, find_lowest_state(tuned_engine, neutral, 1))
            )
            ionisation_energies_ev.append((cation_eh - neutral_eh) * HARTREE_EV)
        qcflow_lambda_ev = compute_four_point_energies(record.neutral, record.ions["hole"]).reorganisation_ev
        print(
            f"{smiles} {qcflow_lambda_ev:.4f} {ionisation_energies_ev[0] - ionisation_energies_ev[1]:.4f}",
            flush=True,
        )


def print_lowest_frequencies(molecules: list[str]) -> None:
    print(
        "lowest frequency in cm⁻¹ of neutral, cation and anion, from the full Hessian; * via a saddle point"
    )
    for smiles in molecules:
        engine, neutral, ions = optimize_all_states(smiles)
        cells = []
        for charge, minimum in zip((0, *CARRIER_CHARGES.values()), (neutral, *ions), strict=True):
            stationary_point, _ = reoptimize_minimum(engine, minimum, charge)
            wavenumber_cm = compute_frequencies(engine, stationary_point, Checkpoint()).lowest_wavenumber_cm
            cells.append(f"{wavenumber_cm:7.0f}{'*' if minimum.saddle_energies_eh else ' '}")
        print(f"{smiles:<24}", *cells, flush=True)


if __name__ == "__main__":
    checks = {
        "reference": compare_with_reference_table,
        "elements": compare_with_exact_integrals,
        "flexible": compare_with_density_fitting,
        "order": compare_atom_orders,
        "frequencies": print_lowest_frequencies,
        "orientation": compare_orientations,
        "same-minima": compare_at_same_minima,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("smiles", nargs="*")
    arguments = parser.parse_args()
    checks[arguments.check](arguments.smiles or DEFAULT_MOLECULES.get(arguments.check, []))
