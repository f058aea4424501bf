"""Conformer search from a SMILES: ETKDG generates candidates and GFN2-xTB ranks them.

The search is bounded by iteration counts, not by wall time, so a slow machine finds the same conformer.
The ETKDG timeout raises an error and never shortens the search.
"""

import time
from contextlib import suppress

import numpy as np
from ase import Atoms
from rdkit import Chem, rdBase
from rdkit.Chem import rdCoordGen, rdDistGeom, rdForceFieldHelpers, rdMolTransforms

from qcflow.engines.scf_result import ENERGY_RESOLUTION_EH
from qcflow.engines.xtb import XtbCalculator
from qcflow.errors import CalculationError
from qcflow.geometry.connectivity import METALS
from qcflow.geometry.symmetry import compute_distance_matrix
from qcflow.molecules.bonds import (
    copy_with_positions,
    describe_structure_change,
    get_atomic_numbers,
    parse_smiles_with_hydrogens,
)
from qcflow.molecules.coordination import find_coordination_centres, find_macrocycles
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.kekule import get_neighbours
from qcflow.molecules.restraints import (
    FLEXIBLE_RING_ATOM,
    DistanceRestraints,
    build_chair_restraints,
    build_coordination_restraints,
    build_macrocycle_restraints,
    find_chair_rings,
)
from qcflow.recipe import Structure
from qcflow.units import BOHR_ANGSTROM

_ROTATABLE_BOND = Chem.MolFromSmarts("[!D1&!$(*#*)&!$([CH3])]-&!@[!D1&!$([CH3])&!$(*#[D1])&!$(*#[CH])]")
_MAX_RELAXED_CANDIDATES = 4
_MAX_TORSION_FLIPS = 12
RANKING_TOLERANCE_EH = 3e-6
_MAX_EMBEDDING_ATTEMPTS = 30
_EMBEDDING_TIMEOUT_S = 300
_LAYOUT_BOND_LENGTH_ANGSTROM = 1.42

ScoredConformer = tuple[float, np.ndarray]  # xTB energy in hartree, and positions in Å


def embed_molecule(smiles: str, structure: Structure = Structure()) -> Atoms:  # noqa: B008 (frozen)
    """Return the lowest conformer found, relaxed with GFN2-xTB; identical for all equivalent SMILES."""
    mol = parse_smiles_with_hydrogens(canonicalize_smiles(smiles))
    atomic_numbers = get_atomic_numbers(mol)
    candidates: list[ScoredConformer] = []
    errors = []
    coordination_restraints = list(build_coordination_restraints(mol))
    for restraints in [
        *coordination_restraints,
        *build_macrocycle_restraints(mol),
        *build_chair_restraints(mol),
        None,
    ]:
        try:
            candidates += _search_conformers(mol, structure, restraints)
        except CalculationError as error:
            errors.append(error)
        # At a metal the chelate has the lower energy. At boron or silicon the open form can be lower.
        if (
            candidates
            and coordination_restraints
            and restraints is coordination_restraints[-1]
            and not METALS.isdisjoint(atomic_numbers)
        ):
            break
    if not candidates:
        raise errors[-1]
    best_conformer = min(candidates, key=lambda conformer: round(conformer[0], 5))
    if structure.conformers > 1:
        best_conformer = _optimize_torsion_flips(mol, best_conformer)
    return Atoms(atomic_numbers, _relax_conformer(mol, best_conformer[1], 1e-9)[1])


def needs_extended_search(mol: Chem.Mol) -> bool:
    """Return whether `embed_molecule` goes beyond plain ETKDG: for a macrocycle, a chair or a complex."""
    return bool(find_macrocycles(mol) or find_chair_rings(mol) or find_coordination_centres(mol))


def _search_conformers(
    mol: Chem.Mol, structure: Structure, restraints: DistanceRestraints | None
) -> list[ScoredConformer]:
    """Return up to `_MAX_RELAXED_CANDIDATES` relaxed conformers; raise the last error if none relaxes."""
    atomic_numbers = get_atomic_numbers(mol)
    initial_geometries = _generate_initial_geometries(mol, structure, restraints)
    if len(initial_geometries) > _MAX_RELAXED_CANDIDATES:
        initial_geometries.sort(key=lambda positions: _compute_xtb_energy(atomic_numbers, positions))
    candidates: list[ScoredConformer] = []
    for initial_positions in initial_geometries[: 2 * _MAX_RELAXED_CANDIDATES]:
        try:
            candidates.append(_relax_conformer(mol, initial_positions, RANKING_TOLERANCE_EH))
        except CalculationError as error:
            last_error = error
        if len(candidates) == _MAX_RELAXED_CANDIDATES:
            break
    if not candidates:
        raise last_error
    return candidates


def _generate_initial_geometries(
    mol: Chem.Mol, structure: Structure, restraints: DistanceRestraints | None
) -> list[np.ndarray]:
    """Return ETKDG geometries, optimised with MMFF and deduplicated if MMFF has parameters for `mol`."""
    degrees_of_freedom = len(mol.GetSubstructMatches(_ROTATABLE_BOND))
    degrees_of_freedom += len(mol.GetSubstructMatches(FLEXIBLE_RING_ATOM))
    degrees_of_freedom += sum(not stereo.specified for stereo in Chem.FindPotentialStereo(mol))
    macrocycle_atom_count = len(set().union(*find_macrocycles(mol)))
    # A restrained macrocycle has few conformations.
    degrees_of_freedom += min(macrocycle_atom_count, 1) if restraints else macrocycle_atom_count
    conformer_count = min(structure.conformers, 2 + 6 * degrees_of_freedom)
    if restraints:
        mol = _run_etkdg(restraints.mol, conformer_count, structure.seed, restraints.bounds)
    else:
        mol = _run_etkdg(mol, conformer_count, structure.seed)
        if macrocycle_atom_count:
            mol.AddConformer(_build_planar_conformer(mol, structure.seed), assignId=True)
    geometries = [conformer.GetPositions() for conformer in mol.GetConformers()]
    with rdBase.BlockLogs():
        # MMFF overwrites the aromaticity of its argument; `mol` is a copy here.
        if len(Chem.GetMolFrags(mol)) > 1 or not rdForceFieldHelpers.MMFFHasAllMoleculeParams(mol):
            return geometries
        mmff_results = rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(mol, maxIters=500, mmffVariant="MMFF94s")
    positions_by_energy: dict[float, np.ndarray] = {}
    for (_, energy), conformer in zip(mmff_results, mol.GetConformers(), strict=True):
        positions_by_energy.setdefault(round(energy, 2), conformer.GetPositions())
    return list(positions_by_energy.values())


def _build_planar_conformer(mol: Chem.Mol, seed: int) -> Chem.Conformer:
    """Return the slightly perturbed 2D layout of `mol`.

    ETKDG seldom samples the single planar conformation of a conjugated macrocycle.
    """
    layout = Chem.RemoveHs(mol)
    rdCoordGen.AddCoords(layout)
    positions = layout.GetConformer().GetPositions()
    positions *= _LAYOUT_BOND_LENGTH_ANGSTROM / np.median(
        compute_distance_matrix(positions)[Chem.GetAdjacencyMatrix(layout) > 0]
    )
    positions = (
        Chem.AddHs(copy_with_positions(layout, positions), addCoords=True).GetConformer().GetPositions()
    )
    positions += np.random.default_rng(seed).normal(scale=0.05, size=positions.shape)
    return Chem.Conformer(copy_with_positions(mol, positions).GetConformer())


def _run_etkdg(mol: Chem.Mol, conformer_count: int, seed: int, bounds: np.ndarray | None = None) -> Chem.Mol:
    """Return a copy of `mol` with up to `conformer_count` conformers."""
    mol = Chem.Mol(mol)
    deadline = time.monotonic() + _EMBEDDING_TIMEOUT_S
    # Long chains need random initial coordinates, and strained rings need ETKDG's planarity terms disabled.
    for use_random_coords, use_knowledge_terms in ((False, True), (True, True), (True, False)):
        options = rdDistGeom.ETKDGv3()
        options.randomSeed = seed
        options.maxIterations = _MAX_EMBEDDING_ATTEMPTS
        options.timeout = _EMBEDDING_TIMEOUT_S
        options.useRandomCoords = use_random_coords
        options.useBasicKnowledge = options.useExpTorsionAnglePrefs = use_knowledge_terms
        if bounds is not None:
            options.SetBoundsMat(bounds)
            options.embedFragmentsSeparately = False
        # Embed one conformer first, so that a failing molecule is not attempted `conformer_count` times.
        for requested_count in sorted({1, conformer_count}):
            with rdBase.BlockLogs():
                conformer_ids = [
                    conformer_id
                    for conformer_id in rdDistGeom.EmbedMultipleConfs(mol, requested_count, options)
                    if conformer_id >= 0
                ]
            if time.monotonic() > deadline:
                raise CalculationError("embedding", f"no 3D structure was found in {_EMBEDDING_TIMEOUT_S} s")
            if not conformer_ids:
                break
        if conformer_ids:
            return mol
    raise CalculationError("embedding", "no 3D structure satisfies the ring and stereochemistry constraints")


def _optimize_torsion_flips(mol: Chem.Mol, best_conformer: ScoredConformer) -> ScoredConformer:
    """Rotate each conjugated single bond by 180° in turn, and return the lowest conformer.

    Sampling alone misses the all-anti chain.
    """
    ranks = list(Chem.CanonicalRankAtoms(mol, breakTies=False))
    torsions = []
    for axis in mol.GetSubstructMatches(_ROTATABLE_BOND):
        substituents = [
            [atom for atom in get_neighbours(mol, end_atom) if atom not in axis] for end_atom in axis
        ]
        is_asymmetric = all(
            len(atoms) <= 2 and len({ranks[atom] for atom in atoms}) == len(atoms) for atoms in substituents
        )
        if is_asymmetric and mol.GetBondBetweenAtoms(*axis).GetIsConjugated():
            torsions.append((substituents[0][0], *axis, substituents[1][0]))
    for torsion in torsions[:_MAX_TORSION_FLIPS]:
        flipped_mol = copy_with_positions(mol, best_conformer[1])
        conformer = flipped_mol.GetConformer()
        # RDKit raises ValueError for a torsion through collinear atoms, and a flip can cause a steric clash.
        with suppress(CalculationError, ValueError):
            dihedral_deg = rdMolTransforms.GetDihedralDeg(conformer, *torsion)
            rdMolTransforms.SetDihedralDeg(conformer, *torsion, dihedral_deg + 180)
            if describe_structure_change(mol, conformer.GetPositions()) is None:
                trial_conformer = _relax_conformer(mol, conformer.GetPositions(), RANKING_TOLERANCE_EH)
                if trial_conformer[0] < best_conformer[0] - ENERGY_RESOLUTION_EH:
                    best_conformer = trial_conformer
    return best_conformer


def _compute_xtb_energy(atomic_numbers: np.ndarray, positions: np.ndarray) -> float:
    try:
        return XtbCalculator(atomic_numbers).compute_energy_and_gradient(positions / BOHR_ANGSTROM)[0]
    except CalculationError:
        return np.inf


def _relax_conformer(mol: Chem.Mol, positions: np.ndarray, tolerance_eh: float) -> ScoredConformer:
    relaxed_bohr, energy = XtbCalculator(get_atomic_numbers(mol)).optimize_geometry(
        positions / BOHR_ANGSTROM, tolerance_eh, max_steps=100
    )
    if change := describe_structure_change(mol, relaxed_bohr * BOHR_ANGSTROM):
        raise CalculationError("embedding", f"the structure changed during GFN2-xTB relaxation: {change}")
    return energy, relaxed_bohr * BOHR_ANGSTROM
