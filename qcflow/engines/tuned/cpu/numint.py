"""Exchange-correlation quadrature on a grid whose AO values are cached for each geometry."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from pyscf import gto
from pyscf.dft import gen_grid, numint, radi

from qcflow.engines.ao_symmetry import get_ao_reflection
from qcflow.engines.tuned.cpu import becke, eval_ao
from qcflow.engines.tuned.cpu.basis import PackedBasis
from qcflow.engines.tuned.cpu.workspace import Workspace
from qcflow.engines.tuned.grid_levels import GridLevel, get_atomic_grid_sizes
from qcflow.geometry.symmetry import MirrorPlane, compute_distance_matrix, symmetrize_vectors

# Geometric spacing, because a heavy atom's 1s function decays by 15 orders of magnitude within 0.1 bohr.
_SAMPLE_RADII_BOHR = np.geomspace(1e-3, 100, 1000)
_POINTS_PER_BLOCK = 640
_XC_BATCH_SIZE = 8192
_BECKE_WEIGHT_CUTOFF = 1e-9
_DENSITY_CUTOFF = 1e-10
_POTENTIAL_CUTOFF = 1e-15


class AtomicGrids:
    """The geometry-independent grid data of one molecule: atom-centred points and AO cut-off radii."""

    def __init__(self, mol: gto.Mole, shells: PackedBasis, grid_level: GridLevel) -> None:
        self.mol = mol
        self.shells = shells
        element_grids = gen_grid.gen_atomic_grids(
            mol, get_atomic_grid_sizes(mol, grid_level), radi.treutler_ahlrichs, prune=grid_level.prune
        )
        atom_grids = [element_grids[symbol] for symbol in mol.elements]
        self.offsets = np.vstack([offsets for offsets, _ in atom_grids])
        self.volumes = np.concatenate([volumes for _, volumes in atom_grids])
        self.atom_indices = np.repeat(np.arange(mol.natm), [len(volumes) for _, volumes in atom_grids])

        # Treutler's atomic size adjustment, which shifts a cell boundary towards the smaller atom.
        sqrt_radii = np.sqrt(radi.BRAGG_RADII[[gto.charge(symbol) for symbol in mol.elements]])
        self.radii_adjustment = (
            0.25 * (sqrt_radii / sqrt_radii[:, None] - sqrt_radii[:, None] / sqrt_radii)
        ).clip(-0.5, 0.5)

        radii = _SAMPLE_RADII_BOHR
        degree = np.repeat(shells.degree, np.diff(shells.first_primitive))[:, None]
        amplitude = 0.5 * np.abs(shells.radial).max(axis=1, keepdims=True) * np.maximum(radii, 1) ** degree
        is_significant = amplitude * np.exp(-shells.exponent[:, None] * radii**2) > grid_level.ao_cutoff
        primitive_radii = (is_significant[:, :-1] * radii[1:]).max(axis=1)  # rounded up
        self.cutoff_radii = np.maximum.reduceat(primitive_radii, shells.first_primitive[:-1])[:-1]
        self.atom_cutoff_radii = np.array(
            [self.cutoff_radii[shells.atom[:-1] == atom].max() for atom in range(mol.natm)]
        )


class GridBlock(NamedTuple):
    point_slice: slice
    points: np.ndarray  # [3, point]
    groups: np.ndarray
    ao_indices: np.ndarray
    ao: np.ndarray | None  # None if the AO values exceed the memory budget


class XcGrid:
    """Implements `XcGridBackend`.

    With `mirror`, it stores half of the points and accepts only mirror-symmetric densities.
    """

    def __init__(
        self,
        atomic_grids: AtomicGrids,
        positions: np.ndarray,
        mirror: MirrorPlane | None,
        workspace: Workspace,
        buffer_name: str,
    ) -> None:
        self._atomic_grids = atomic_grids
        self._positions = positions
        self._mirror = mirror
        self._workspace = workspace
        self._ao_reflection = (
            None if mirror is None else get_ao_reflection(atomic_grids.mol, mirror.permutation)
        )
        self._becke_arguments = (positions, compute_distance_matrix(positions), atomic_grids.radii_adjustment)
        shells = atomic_grids.shells
        self._nao = len(shells.ao_index) - 1

        points = positions[atomic_grids.atom_indices] + atomic_grids.offsets
        weights = atomic_grids.volumes * (1 if mirror is None else 1 + np.sign(points[:, 2].round(7)))
        nonzero_indices = np.flatnonzero(weights)
        group_of_function = np.repeat(
            np.arange(len(atomic_grids.cutoff_radii)), np.diff(shells.first_function[:-1])
        )

        def screen_block(point_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            becke_weights, distance = becke.compute_becke_weights(
                np.ascontiguousarray(points[point_indices].T), *self._becke_arguments
            )
            becke_weights = becke_weights[
                atomic_grids.atom_indices[point_indices], np.arange(len(point_indices))
            ]
            weights[point_indices] *= becke_weights
            is_significant = (becke_weights > _BECKE_WEIGHT_CUTOFF) & (
                distance < atomic_grids.atom_cutoff_radii[:, None]
            ).any(axis=0)
            min_distances = distance.min(axis=1, where=is_significant, initial=np.inf)
            return point_indices[is_significant], min_distances[shells.atom[:-1]] < atomic_grids.cutoff_radii

        screened_blocks = [
            screened_block
            for screened_block in workspace.map_blocks(screen_block, _cluster_points(points, nonzero_indices))
            if screened_block[1].any()
        ]

        point_order = np.concatenate([point_indices for point_indices, _ in screened_blocks])
        self.weights = weights[point_order]
        self._atom_indices = atomic_grids.atom_indices[point_order]
        element_counts = [
            4 * len(point_indices) * int(group_mask[group_of_function].sum())
            for point_indices, group_mask in screened_blocks
        ]
        storage: Sequence[np.ndarray | None] = [None] * len(element_counts)
        ao_cache = workspace.try_allocate_cache(buffer_name, sum(element_counts), np.float32)
        if ao_cache is not None:
            storage = np.split(ao_cache, np.cumsum(element_counts)[:-1])
        self._blocks = []
        start = 0
        for (point_indices, group_mask), ao in zip(screened_blocks, storage, strict=True):
            stop = start + len(point_indices)
            self._blocks.append(
                GridBlock(
                    point_slice=slice(start, stop),
                    points=np.ascontiguousarray(points[point_indices].T),
                    groups=np.flatnonzero(group_mask),
                    ao_indices=shells.ao_index[:-1][group_mask[group_of_function]],
                    ao=None if ao is None else ao.reshape(4, -1, len(point_indices)),
                )
            )
            start = stop
        if ao_cache is not None:
            workspace.map_blocks(lambda block: self._eval_ao(block, block.ao), self._blocks)

    def symmetrize_matrices(self, matrices: np.ndarray) -> np.ndarray:
        if self._ao_reflection is None:
            return matrices
        image_indices, signs = self._ao_reflection
        return (matrices + matrices[..., image_indices, :][..., image_indices] * np.outer(signs, signs)) / 2

    def eval_rho(self, dms: np.ndarray) -> np.ndarray:
        """Evaluate the densities of `dms` and their gradients: shape (len(dms), 4, ngrids)."""
        out = np.empty((len(dms), 4, len(self.weights)))

        def fill_block(block: GridBlock) -> None:
            ao = self._get_ao(block)
            for dm, rho in zip(dms, out, strict=True):
                rho[:, block.point_slice] = eval_ao.eval_rho_block(ao, block.ao_indices, dm)

        self._workspace.map_blocks(fill_block, self._blocks)
        out[:, 1:] *= 2
        return out

    def build_vxc(self, potentials: np.ndarray) -> np.ndarray:
        weighted_potentials = self._apply_weights(potentials)

        def accumulate_blocks(blocks: Iterable[GridBlock]) -> np.ndarray:
            total = np.zeros((len(potentials), self._nao, self._nao))
            for block in blocks:
                ao = self._get_ao(block)
                for potential, matrix in zip(weighted_potentials, total, strict=True):
                    eval_ao.add_vxc_block(
                        ao, block.ao_indices, potential[:, block.point_slice].copy(), matrix
                    )
            return total

        half_vxc = np.sum(self._workspace.map_partitions(accumulate_blocks, self._blocks), axis=0)
        return half_vxc + half_vxc.transpose(0, 2, 1)

    def eval_xc(self, xc_code: str, dms: np.ndarray, deriv: int = 1) -> tuple[np.ndarray, np.ndarray]:
        densities = self.eval_rho(dms)
        total_density = densities[:, 0].sum(axis=0)
        energy = np.zeros_like(total_density)
        derivative = np.zeros((len(dms), 4) * deriv + total_density.shape)

        def fill_slice(point_slice: slice) -> None:
            rho = np.ascontiguousarray(
                densities[0, :, point_slice] if len(dms) == 1 else densities[:, :, point_slice]
            )
            xc_values = numint.NumInt().eval_xc_eff(xc_code, rho, deriv=deriv, xctype="GGA")
            is_significant = total_density[point_slice] > _DENSITY_CUTOFF
            energy[point_slice] = (
                xc_values[0] * total_density[point_slice] * self.weights[point_slice] * is_significant
            )
            derivative[..., point_slice] = (xc_values[deriv] * is_significant).reshape(
                derivative[..., point_slice].shape
            )

        self._workspace.map_blocks(
            fill_slice,
            [slice(start, start + _XC_BATCH_SIZE) for start in range(0, len(total_density), _XC_BATCH_SIZE)],
        )
        return energy, derivative

    def compute_gradient(self, xc_code: str, dms: np.ndarray) -> np.ndarray:
        energy, potentials = self.eval_xc(xc_code, dms)
        weighted_potentials = self._apply_weights(potentials)

        def accumulate_blocks(blocks: Iterable[GridBlock]) -> np.ndarray:
            atom_gradient = np.zeros_like(self._positions)
            for block in blocks:
                point_slice, points, groups, ao_indices, _ = block
                ao = self._get_ao(block)
                point_gradient = np.zeros_like(points)
                atom_indices = self._atom_indices[point_slice]
                basis_arguments = (self._atomic_grids.shells, groups, self._positions, points)
                potential = weighted_potentials[:, :, point_slice].copy()
                eval_ao.add_ao_gradient(
                    *basis_arguments, ao, ao_indices, dms, potential, atom_gradient, point_gradient
                )
                becke.add_weight_gradient(
                    points,
                    atom_indices,
                    energy[point_slice],
                    *self._becke_arguments,
                    atom_gradient,
                    point_gradient,
                )
                np.add.at(atom_gradient, atom_indices, point_gradient.T)
            return atom_gradient

        return symmetrize_vectors(
            np.sum(self._workspace.map_partitions(accumulate_blocks, self._blocks), axis=0), self._mirror
        )

    def _get_ao(self, block: GridBlock) -> np.ndarray:
        return self._eval_ao(block, None) if block.ao is None else block.ao

    def _eval_ao(self, block: GridBlock, out: np.ndarray | None) -> np.ndarray:
        if out is None:
            out = np.empty((4, len(block.ao_indices), block.points.shape[1]), np.float32)
        eval_ao.eval_ao_block(self._atomic_grids.shells, block.groups, self._positions, block.points, out)
        return out

    def _apply_weights(self, potentials: np.ndarray) -> np.ndarray:
        weighted_potentials = (potentials * self.weights).astype(np.float32)
        weighted_potentials[np.abs(weighted_potentials) < _POTENTIAL_CUTOFF] = 0
        return weighted_potentials


def _cluster_points(points: np.ndarray, point_indices: np.ndarray) -> list[np.ndarray]:
    """Split `point_indices` into compact blocks of similar size, bisecting the axis of largest variance."""
    block_count = math.ceil(len(point_indices) / _POINTS_PER_BLOCK)
    if block_count == 1:
        return [point_indices]
    coordinates = points[point_indices].T.copy()
    split_index = len(point_indices) * (block_count // 2) // block_count
    sorted_indices = point_indices[
        np.argpartition(coordinates[coordinates.var(axis=1).argmax()], split_index)
    ]
    return _cluster_points(points, sorted_indices[:split_index]) + _cluster_points(
        points, sorted_indices[split_index:]
    )
