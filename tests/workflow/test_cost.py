import pytest
from pyscf import gto
from rdkit import Chem

from qcflow.engines.method import COMMON_ELEMENTS_BY_BASIS
from qcflow.recipe import Method, Recipe
from qcflow.workflow.cost import count_basis_functions, estimate_core_seconds, estimate_memory_mb


@pytest.mark.parametrize("smiles", ["c1ccsc1", "Clc1cc[nH]c1C#N", "[2H]O[SiH3]", "C[C@H](F)Sc1ccccc1"])
def test_basis_function_count_from_smiles_matches_pyscf(smiles):
    symbols = [atom.GetSymbol() for atom in Chem.AddHs(Chem.MolFromSmiles(smiles)).GetAtoms()]
    mol = gto.M(atom=[(symbol, (0, 0, i)) for i, symbol in enumerate(symbols)], basis="3-21g*")
    assert count_basis_functions(smiles, len(symbols)) == mol.nao


def test_diffuse_basis_has_pyscf_engine_cost():
    tuned_seconds, pyscf_seconds = (
        estimate_core_seconds(
            "c1ccccc1", 12, Recipe(method={"basis": "6-31+g*", "engine": engine}), ["neutral"]
        )
        for engine in ("tuned", "pyscf")
    )
    assert tuned_seconds == pyscf_seconds


def test_cost_grows_with_size_basis_and_parts():
    default_recipe = Recipe()
    large_basis_recipe = Recipe(method=Method(basis="def2-tzvp"))
    baseline_seconds = estimate_core_seconds("c1ccsc1", 9, default_recipe, ["neutral"])
    assert estimate_core_seconds("c1ccsc1", 9, default_recipe, ["neutral", "hole"]) > baseline_seconds
    assert estimate_core_seconds("c1ccsc1", 9, large_basis_recipe, ["neutral"]) > 4 * baseline_seconds
    assert (
        estimate_core_seconds("c1ccc(s1)" * 7 + "c1cccs1", 58, default_recipe, ["neutral"])
        > 50 * baseline_seconds
    )
    assert estimate_memory_mb(70, "def2-tzvp") > estimate_memory_mb(70) > estimate_memory_mb(9)


def test_common_elements_exist_in_their_basis():
    for basis, symbols in COMMON_ELEMENTS_BY_BASIS.items():
        assert all(gto.basis.load(basis, symbol) for symbol in symbols)
