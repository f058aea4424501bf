"""The auxiliary basis in the layout of the integral kernels."""

import numpy as np
from pyscf import gto

from qcflow.engines.tuned.auxbasis import make_auxbasis, make_reduced_auxbasis
from qcflow.engines.tuned.cpu.basis import list_solid_harmonics, pack_basis
from qcflow.engines.tuned.cpu.hermite import GaussianSources
from qcflow.engines.tuned.cpu.integrals import pair_with_unit_function, split_pair_blocks
from qcflow.engines.tuned.exchange import TwoElectronOperator

_POINT_CHARGE_EXPONENT = 1e18
# A product of primitives with a smaller charge is omitted from both nuclear attraction and repulsion.
_CHARGE_CUTOFF = 3e-8
_REDUCED_CHARGE_CUTOFF = 1e-5
_ROWS_PER_BLOCK = 256
_BATCHES_PER_SET = 10  # exceeds the number of angular momenta


class AuxiliaryBasis:
    """The auxiliary functions as the columns of the integrals, preceded by one column for each nucleus.

    The first `valence_count` functions form an approximate basis for changes in the valence density.
    `reduced_auxbasis` selects a smaller basis, sufficient for the sign of a curvature.
    """

    def __init__(self, mol: gto.Mole, reduced_auxbasis: bool = False) -> None:
        basis = make_reduced_auxbasis(mol) if reduced_auxbasis else make_auxbasis(mol)
        self.charge_cutoff = _REDUCED_CHARGE_CUTOFF if reduced_auxbasis else _CHARGE_CUTOFF
        auxmol = gto.M(atom=mol._atom, unit="bohr", basis=basis, spin=None, verbose=0)
        self.shells = pack_basis(auxmol)
        self.pairs = pair_with_unit_function(self.shells)
        self.pair_blocks = split_pair_blocks(self.pairs, _ROWS_PER_BLOCK)

        atom = auxmol._bas[:, gto.ATOM_OF]
        degree = auxmol._bas[:, gto.ANG_OF]
        exponent = np.concatenate(auxmol.bas_exps())
        norm = gto.gto_norm(degree, exponent) * (-0.5 / exponent) ** degree
        is_valence = _is_valence_shell(auxmol.atom_charges()[atom], atom, degree, exponent)
        self.valence_count = int((2 * degree + 1) @ is_valence)

        # The nuclei are very tight s functions in the first batch. They have no index in `auxmol`.
        atom_indices = np.arange(mol.natm)
        unit_charge = (_POINT_CHARGE_EXPONENT / np.pi) ** 1.5 / list_solid_harmonics(0)[0][0][1]
        batch = degree + _BATCHES_PER_SET * ~is_valence
        sort_indices = np.lexsort((atom, exponent, batch))
        self._source_atoms = np.concatenate([atom_indices, atom[sort_indices]])
        batch = np.concatenate([0 * atom_indices, batch[sort_indices]])
        exponent = np.concatenate([np.full(mol.natm, _POINT_CHARGE_EXPONENT), exponent[sort_indices]])
        norm = np.concatenate([-mol.atom_charges() * unit_charge, norm[sort_indices]])
        first_ao = np.concatenate([0 * atom_indices, auxmol.ao_loc[sort_indices]])

        batches, batch_sizes = np.unique(batch, return_counts=True)
        degrees = batches % _BATCHES_PER_SET
        columns = [(batch == b, m) for b, n in zip(batches, degrees, strict=True) for m in range(2 * n + 1)]
        self.atom_of_column = np.concatenate([self._source_atoms[batch_mask] for batch_mask, _ in columns])
        ao_of_column = np.concatenate([first_ao[batch_mask] + m for batch_mask, m in columns])[mol.natm :]
        self.naux = len(ao_of_column)
        self._column_of_row = np.argsort(ao_of_column)[self.pairs.ao_indices[0]]

        terms = [harmonic for n in range(degrees.max() + 1) for harmonic in list_solid_harmonics(n)]
        self._sources = GaussianSources(
            degree=degrees.astype(np.int64),
            first_source=np.cumsum([0, *batch_sizes]),
            first_column=np.cumsum([0, *(batch_sizes * (2 * degrees + 1))]),
            centre=np.empty((3, 0)),
            exponent=exponent,
            weight=2 * np.pi**2.5 * norm / exponent,
            first_term=np.cumsum([0, *map(len, terms)]),
            powers=np.array([powers for harmonic in terms for powers, _ in harmonic]),
            angular=np.array([weight for harmonic in terms for _, weight in harmonic]),
            operator_weight=np.empty(0),
            operator_attenuation=np.empty(0),
        )

    def get_block_columns(self, block: tuple[int, int]) -> np.ndarray:
        """Return the column index of each auxiliary function in `block`, a range of `self.pairs`."""
        return self._column_of_row[self.pairs.get_row_slice(block)]

    def build_sources(self, positions: np.ndarray, operator: TwoElectronOperator) -> GaussianSources:
        weights = np.array([operator.short_range, operator.long_range - operator.short_range])
        omegas = np.array([np.inf, operator.omega])
        return self._sources._replace(
            centre=np.ascontiguousarray(positions[self._source_atoms].T),
            operator_weight=weights[weights != 0],
            operator_attenuation=omegas[weights != 0] ** -2,
        )


def _is_valence_shell(
    atomic_numbers: np.ndarray, atom_indices: np.ndarray, degree: np.ndarray, exponent: np.ndarray
) -> np.ndarray:
    """Return a mask of each atom's valence shells.

    They are the five most diffuse s, the three most diffuse p and the second most diffuse d shell. On H and
    He, they are the two most diffuse s shells.
    """
    is_same_series = (atom_indices[:, None] == atom_indices) & (degree[:, None] == degree)
    rank = (is_same_series & (exponent < exponent[:, None])).sum(axis=1)
    is_heavy_valence = (
        ((degree == 0) & (rank < 5)) | ((degree == 1) & (rank < 3)) | ((degree == 2) & (rank == 1))
    )
    return np.where(atomic_numbers > 2, is_heavy_valence, (degree == 0) & (rank < 2))
