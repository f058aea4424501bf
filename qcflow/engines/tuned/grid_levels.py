"""The sizes and pruning of the XC grids, which every backend shares."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pyscf import gto
from pyscf.dft import gen_grid, radi


class GridLevel(NamedTuple):
    sizes: dict[int, tuple[int, int]]  # maximum atomic number -> (radial, angular) point counts
    ao_cutoff: float
    prune: Callable[[int, np.ndarray, int], np.ndarray]  # returns the angular point count at each radius


def _prune_core_region(atomic_number: int, radii: np.ndarray, angular_point_count: int) -> np.ndarray:
    return np.where(radii < 0.25 * radi.BRAGG_RADII[atomic_number], 14, angular_point_count)


# With 194 angular points on carbon, a biaryl's torsion has an error of 0.5°, which shifts λ by several meV.
FINE_GRID = GridLevel(
    {2: (30, 194), 10: (40, 302), 18: (50, 302), 118: (65, 302)}, 1e-5, gen_grid.nwchem_prune
)
# A third of the points of FINE_GRID: sufficient for the sign of a curvature. Fewer angular points on hydrogen
# can miss a ring's buckling mode, and fewer on carbon shift a torsion.
MEDIUM_GRID = GridLevel(
    {2: (16, 146), 10: (22, 194), 18: (30, 194), 118: (50, 194)}, 1e-4, gen_grid.nwchem_prune
)
# A ninth of the points of FINE_GRID: sufficient for the change of the potential within one SCF.
COARSE_GRID = GridLevel({2: (12, 26), 10: (18, 50), 18: (24, 50), 118: (36, 50)}, 2e-3, _prune_core_region)


def get_atomic_grid_sizes(mol: gto.Mole, grid_level: GridLevel = FINE_GRID) -> dict[str, tuple[int, int]]:
    """Return the radial and angular point counts of each element, before pruning."""
    return {
        symbol: next(
            size
            for max_atomic_number, size in grid_level.sizes.items()
            if gto.charge(symbol) <= max_atomic_number
        )
        for symbol in mol._basis
    }
