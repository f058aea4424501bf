"""Comparison with unmodified PySCF and exact integrals: within 5 meV in λ and 10 meV in orbital energies."""

import math

import ase.io
import pytest
from dft import DATA_DIRECTORY, REFERENCE_LAMBDAS, compute_test_record
from scipy.spatial.distance import pdist

QUICK_CASES = {
    ("thiophene", "lambda"),
    ("thiophene", "lambda-stationary"),
    ("benzoquinone", "lambda-stationary"),
    ("selenophene", "lambda-stationary"),
}
CASES = [
    pytest.param(name, recipe, marks=() if (name, recipe) in QUICK_CASES else pytest.mark.slow)
    for name in REFERENCE_LAMBDAS.index
    for recipe in ("lambda", "lambda-stationary")
]


@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_results_match_reference_table(name, recipe, tmp_path):
    expected = REFERENCE_LAMBDAS.loc[name]
    record, columns = compute_test_record(expected.smiles, tmp_path, recipe)
    has_saddle = not math.isnan(expected.lambda_e_saddle_ev)
    is_saddle_followed = has_saddle and recipe == "lambda"
    expected_lambda_e_ev = (
        expected.lambda_e_saddle_ev if has_saddle and not is_saddle_followed else expected.lambda_e_ev
    )

    assert columns["status"] == "done"
    assert columns["lambda_h_ev"] == pytest.approx(expected.lambda_h_ev, abs=0.005)
    assert math.isnan(expected_lambda_e_ev) or columns["lambda_e_ev"] == pytest.approx(
        expected_lambda_e_ev, abs=0.005
    )
    assert [columns["homo_ev"], columns["lumo_ev"]] == pytest.approx(
        [expected.homo_ev, expected.lumo_ev], abs=0.01
    )
    assert set(columns["flags"].split(";")) - {"", "unbound_anion"} == (
        {"saddle_followed_e"} if is_saddle_followed else set()
    )
    is_planar = [
        not any(z for _, _, z in minimum.positions_angstrom) for minimum in record.get_geometries().values()
    ]
    assert is_planar == [True, True, not is_saddle_followed]
    reference_atoms = next(
        atoms for atoms in ase.io.read(DATA_DIRECTORY / "minima.extxyz", ":") if atoms.info["name"] == name
    )
    distances = sorted(pdist(record.neutral.positions_angstrom))
    assert distances == pytest.approx(sorted(pdist(reference_atoms.positions)), abs=0.003)
