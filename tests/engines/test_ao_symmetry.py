import numpy as np
import pytest
from pyscf import gto

from qcflow.engines.ao_symmetry import get_ao_reflection


@pytest.mark.parametrize("basis", ["3-21g*", "cc-pvtz"])
def test_reflected_aos_equal_their_signed_images(basis):
    mol = gto.M(atom="H 0 1 1; S 0 0 0; H 0 1 -1", basis=basis, verbose=0)
    image_indices, signs = get_ao_reflection(mol, (2, 1, 0))
    points = np.random.default_rng(0).normal(size=(20, 3))
    expected = mol.eval_gto("GTOval_sph", points * [1, 1, -1])
    assert mol.eval_gto("GTOval_sph", points)[:, image_indices] * signs == pytest.approx(expected, abs=1e-12)
