import os
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from dft import NO_CURVATURE_CHECK, compute_test_record, create_test_engine

from qcflow.engines.dispersion import compute_dispersion
from qcflow.engines.method import check_method, describe_method, is_method_revised
from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe, find_builtin_recipes, load_recipe
from qcflow.report.methods import build_methods_paragraph, format_level_of_theory
from qcflow.report.record_statistics import RecordStatistics
from qcflow.resources import Resources


@pytest.mark.parametrize("name", find_builtin_recipes())
def test_builtin_recipe_methods_are_valid(name):
    assert check_method(load_recipe(name).method) is None


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"functional": "b3lpy"}, "no functional"),
        ({"functional": ""}, "no functional"),
        ({"functional": "b3lyp-d3bj"}, "method.dispersion"),
        ({"functional": "svwn", "dispersion": "d3bj"}, "no parameters"),
    ],
)
def test_invalid_method_raises_input_error(method, message):
    with pytest.raises(InputError, match=message):
        check_method(Method(**method))


@pytest.mark.parametrize("functional", ["b3lyp", "pbe0", "cam-b3lyp"])
@pytest.mark.parametrize("kind", ["d3bj", "d3zero", "d4"])
def test_dispersion_between_distant_atoms_is_attractive(functional, kind):
    positions = np.array([[0, 0, 0], [0, 0, 12.0]])
    energy, gradient = compute_dispersion(
        Method(functional=functional, dispersion=kind), np.array([18, 18]), positions, 0
    )
    assert energy == pytest.approx(-64.3 / 12**6, rel=0.5)  # argon's C6
    assert gradient[1, 2] > 0


def test_pyscf_config_file_does_not_redefine_b3lyp(tmp_path):
    (tmp_path / "conf.py").write_text("B3LYP_WITH_VWN5 = True\n")
    script = (
        "from pyscf.dft.libxc import parse_xc; from qcflow.recipe import load_recipe\n"
        "print(parse_xc('b3lyp') == parse_xc('b3lyp5'), parse_xc(load_recipe().method.functional)[1][0][0])"
    )
    environment = os.environ | {"PYSCF_CONFIG_FILE": str(tmp_path / "conf.py")}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["True", "402"]  # libxc's ID for the VWN-RPA form


def test_mol_has_memory_limit_and_spherical_aos():
    engine, positions, _ = create_test_engine("S", Resources(memory_mb=1234))
    mol = engine.build_mol(positions)
    assert (mol.max_memory, mol.nao) == (1234, 13 + 5 + 4)


@pytest.mark.parametrize(
    ("method", "symbols", "expected"),
    [
        ({}, "H C I", False),
        ({"dispersion": "d4"}, "H C", False),
        ({"functional": "pbe0", "basis": "def2-svp", "dispersion": "d3bj"}, "H C I", False),
        ({"functional": "wb97x"}, "H C", False),
        ({"functional": "b97-d", "dispersion": "d3bj"}, "H C", False),
        ({"basis": "def2-mtzvp"}, "H C Br", False),
        ({"basis": "def2-mtzvp"}, "H I", True),
        ({"basis": "ccecp-cc-pvdz"}, "H C", True),
        ({"basis": "gth-dzvp"}, "H C", True),
        ({"basis": "minao"}, "H I", True),
        ({"functional": "wb97x", "dispersion": "d4"}, "H C", True),
        ({"functional": "wb97x", "dispersion": "d3bj"}, "H C", True),
        *(({"functional": name}, "H C", True) for name in ("wb97xd", "wb97xd3", "b97d", "b973c", "b98")),
    ],
)
def test_is_method_revised_detects_methods_misparsed_by_earlier_releases(method, symbols, expected):
    assert is_method_revised(Method(**method), symbols.split()) is expected


def test_recipe_with_rejected_method_loads_with_stored_key():
    recipe = Recipe.model_validate({"method": {"functional": "b973c", "basis": "gth-dzvp"}})
    assert recipe.key == "5fef57c1caad"
    with pytest.raises(InputError, match="composite"):
        check_method(recipe.method)


def test_provenance_and_methods_text_report_dispersion_and_ecp(tmp_path):
    method = {"functional": "pbe", "basis": "sbkjc", "dispersion": "d3bj"}
    recipe = Recipe(method=method, carriers=["hole"], **NO_CURVATURE_CHECK)
    record, _ = compute_test_record("F", tmp_path, recipe)
    assert record.provenance[0].versions["dftd3"] == version("dftd3")
    statistics = RecordStatistics()
    statistics.add_record(record, recipe)
    text = build_methods_paragraph(recipe, statistics)
    assert "PBE-D3(BJ)/SBKJC" in text
    assert "core potentials of the basis set were used for F." in text
    assert f"simple-dftd3 {version('dftd3')}" in text


@pytest.mark.parametrize(
    ("functional", "dispersion", "expected_name", "expected_kind"),
    [
        ("wb97xd", "none", "ωB97X-D", "chg"),
        ("wB97X-D3", "none", "ωB97X-D3", "d3zero"),
        ("wb97xd3", "d3zero", "ωB97X-D3", "d3zero"),
        ("b97d", "none", "B97-D", "d2"),
        ("b97-d", "d3bj", "B97-D3(BJ)", "d3bj"),
        ("LC-wHPBE", "none", "LC-ωHPBE", "none"),
    ],
)
def test_level_of_theory_name_matches_dispersion_correction(
    functional, dispersion, expected_name, expected_kind
):
    method = Method(functional=functional, dispersion=dispersion)
    assert format_level_of_theory(method) == f"{expected_name}/3-21G*"
    assert describe_method(method, ["C"])["dispersion"] == expected_kind
