"""Every basis set that PySCF lists is either given its ECP or rejected."""

import numpy as np
import pytest
from pyscf import gto

from qcflow.engines.method import build_template_mol, check_method, find_unsupported_elements
from qcflow.engines.registry import make_engine
from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe
from qcflow.resources import Resources
from qcflow.units import HARTREE_EV


def test_every_pyscf_basis_is_all_electron_or_has_ecp_or_is_rejected():
    names_by_file = {file: name for name, file in gto.basis.ALIAS.items()}
    symbols = {"C", "Br", "I", "Yb"}
    core_counts = []
    for name in names_by_file.values():
        try:
            supported_symbols = sorted(symbols - set(find_unsupported_elements(symbols, name)))
        except InputError as error:
            assert name in str(error)
            continue
        mol = build_template_mol(np.array([gto.charge(symbol) for symbol in supported_symbols]), name)
        for index, symbol in enumerate(supported_symbols):
            core_counts.append(mol.atom_nelec_core(index))
            max_exponent = max(mol.bas_exp(shell).max() for shell in mol.atom_shell_ids(index))
            # A 1s orbital needs an exponent above Z²; STO-3G has about twice that.
            assert core_counts[-1] or max_exponent > 1.5 * gto.charge(symbol) ** 2, (name, symbol)
    assert core_counts.count(0) > 150
    assert len(core_counts) - core_counts.count(0) > 60


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*gto.basis.GTH_ALIAS, *gto.basis.PP_ALIAS, "DZVP-MOLOPT-SR-GTH"], "GTH pseudopotentials"),
        ([name for name, file in gto.basis.ALIAS.items() if "fit" in str(file).lower()], "auxiliary"),
        (["cc-pVDZ-RI", "sap_grasp_large"], "auxiliary"),
        (["cc-pVTZ-DK", "dzp-dkh", "ANO-RCC", "dyall-v2z", "sarc-dkh"], "relativistic"),
        (["cc-pvdz-pp", "ccecp", "cc-pvdz@1s1p"], "carbon"),
    ],
)
def test_basis_rejection_message_states_reason(names, message):
    for name in names:
        with pytest.raises(InputError, match=message):
            check_method(Method(basis=name))


@pytest.mark.parametrize(
    ("basis", "symbol"), [("minao", "I"), ("pob-tzvp-rev2", "Te"), ("ma-def2-svp", "Yb")]
)
def test_element_with_missing_ecp_is_unsupported(basis, symbol):
    assert find_unsupported_elements(["H", "C", symbol], basis) == [symbol]


@pytest.mark.parametrize(
    ("basis", "expected"),
    [
        ("def2-mtzvpp", [0, 28]),
        ("def2-svp@2s1p", [0, 28]),
        ("ccecp-aug-cc-pvdz", [2, 46]),
        ("bfd-vdz", [2, 46]),
        ("qavg-vszps", [2, 46]),
    ],
)
def test_ecp_core_electron_counts_match_basis(basis, expected):
    mol = build_template_mol(np.array([6, 53]), basis)
    assert [mol.atom_nelec_core(index) for index in range(2)] == expected


@pytest.mark.parametrize("engine", ["tuned", "pyscf"])
def test_hydrogen_iodide_uses_def2_ecp(engine):
    recipe = Recipe(method={"basis": "def2-mtzvp", "engine": engine})
    scf_result = make_engine(np.array([53, 1]), recipe, Resources()).run_scf(
        np.array([[0, 0, 0], [0, 0, 3.05]])
    )
    homo_energy = scf_result.mo_energy[scf_result.mo_occ > 0].max()
    assert homo_energy * HARTREE_EV == pytest.approx(-7.66, abs=0.01)
