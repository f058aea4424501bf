"""The action of a mirror plane on spherical atomic orbitals (AOs)."""

import numpy as np
from pyscf import gto


def get_ao_reflection(mol: gto.Mole, permutation: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the sign of each AO's image in the plane z = 0.

    The reflection maps atom `i` to atom `permutation[i]`.
    """
    starts, stops = mol.aoslice_by_atom()[:, 2:].T
    image_indices = np.arange(mol.nao) + np.repeat(starts[list(permutation)] - starts, stops - starts)
    signs = [_list_z_parities(mol.bas_angular(shell)) * mol.bas_nctr(shell) for shell in range(mol.nbas)]
    return image_indices, np.concatenate(signs)


def _list_z_parities(angular_momentum: int) -> list[float]:
    # PySCF orders p functions as x, y, z, and all others by m.
    if angular_momentum == 1:
        return [1.0, 1.0, -1.0]
    return [(-1.0) ** (angular_momentum + m) for m in range(-angular_momentum, angular_momentum + 1)]
