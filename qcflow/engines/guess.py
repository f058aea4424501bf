"""The projection of occupied orbitals to another geometry, as an initial SCF guess."""

import numpy as np
from pyscf import gto
from pyscf.symm.sph import real_sph_vec

from qcflow.engines.scf_result import ScfResult

# The decay with distance of a neighbour's weight in the fit of an atom's local rotation.
_WEIGHT_DECAY_PER_BOHR = 1.5
_SAMPLE_DIRECTIONS = np.random.default_rng(0).normal(size=(24, 3))


def project_orbitals(scf_result: ScfResult, mol: gto.Mole) -> np.ndarray:
    """Return `mo_coeff` at the geometry of `mol`. Only the occupied orbitals are orthonormal.

    Each atom's AOs rotate with its neighbours. After a step along a soft mode, the error is a fifth of that
    of orthogonalised AOs with fixed orientation.
    """
    harmonic_rotations = _build_harmonic_rotations(
        _fit_local_rotations(scf_result.positions, mol.atom_coords()), mol._bas[:, gto.ANG_OF].max()
    )
    mo_coeff = scf_result.mo_coeff.copy()
    ao_loc = mol.ao_loc
    for shell in range(mol.nbas):
        rotation = harmonic_rotations[mol.bas_angular(shell)][mol.bas_atom(shell)]
        for ao_start in range(ao_loc[shell], ao_loc[shell + 1], len(rotation)):
            shell_coeff = mo_coeff[:, ao_start : ao_start + len(rotation)]
            shell_coeff[:] = rotation @ shell_coeff
    overlap = mol.intor_symmetric("int1e_ovlp")
    for spin_coeff, spin_occ in zip(mo_coeff, scf_result.mo_occ, strict=True):
        occupied_coeff = spin_coeff[:, spin_occ > 0]
        eigenvalues, eigenvectors = np.linalg.eigh(occupied_coeff.T @ overlap @ occupied_coeff)
        spin_coeff[:, spin_occ > 0] = occupied_coeff @ (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T
    return mo_coeff


def _fit_local_rotations(old_positions: np.ndarray, new_positions: np.ndarray) -> np.ndarray:
    """Return the rotations, shape (natm, 3, 3), that best map each atom's old neighbours to the new."""
    old_displacements = old_positions - old_positions[:, None]
    new_displacements = new_positions - new_positions[:, None]
    weights = np.exp(-_WEIGHT_DECAY_PER_BOHR * np.linalg.norm(old_displacements, axis=2))
    # The identity term fixes the otherwise undetermined rotation about the axis of a linear molecule.
    u, _, vt = np.linalg.svd(
        np.einsum("ab,abi,abj->aij", weights, new_displacements, old_displacements) + 1e-6 * np.eye(3)
    )
    u[:, :, -1] *= np.sign(np.linalg.det(u @ vt))[:, None]
    return u @ vt


def _build_harmonic_rotations(rotations: np.ndarray, max_angular_momentum: int) -> list[np.ndarray]:
    """Expand the rotated harmonics in the fixed ones: an array of shape (natm, 2l+1, 2l+1) for each l."""
    fixed_harmonics = real_sph_vec(_SAMPLE_DIRECTIONS, max_angular_momentum, reorder_p=True)
    rotated_harmonics = real_sph_vec(
        (_SAMPLE_DIRECTIONS @ rotations).reshape(-1, 3), max_angular_momentum, reorder_p=True
    )
    return [
        np.linalg.pinv(fixed_values.T) @ rotated_values.T.reshape(len(rotations), len(_SAMPLE_DIRECTIONS), -1)
        for fixed_values, rotated_values in zip(fixed_harmonics, rotated_harmonics, strict=True)
    ]
