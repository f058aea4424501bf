"""Every functional that PySCF lists is either applied with all its terms or rejected."""

import ctypes
import re
import tomllib
from importlib.resources import files

import numpy as np
import pytest
from ase.build import molecule
from pyscf.dft import libxc
from pyscf.scf import dispersion as pyscf_dispersion

from qcflow.engines.dispersion import compute_dispersion, get_dispersion_correction
from qcflow.engines.functionals import get_component_names, get_xc_code, get_xc_signature
from qcflow.engines.method import check_method, find_element_problem, resolve_method
from qcflow.engines.registry import make_engine
from qcflow.errors import InputError
from qcflow.recipe import Method, Recipe
from qcflow.resources import Resources
from qcflow.units import BOHR_ANGSTROM

PYSCF_NAMES = sorted(name.lower() for name in (*libxc.XC_CODES, *libxc.XC_ALIAS))
# The expected values for CLUSTER and WATER are from Psi4 1.11. Positions are in bohr.
CLUSTER = (
    np.array([6, 16, 1, 53, 46, 34]),
    np.array([[0, 0, 0], [0, 0, 3.4], [2, 0, -1], [0, 7, 1], [6, 1, 5], [-5, -4, 2]]),
)
WATER = np.array([8, 1, 1]), np.array([[0, 0, 0], [0, 1.43, 1.11], [0, -1.43, 1.11]])


def list_accepted_methods(names, dispersion="none"):
    methods = []
    for name in names:
        method = Method(functional=name, dispersion=dispersion)
        try:
            check_method(method)
        except InputError as error:
            assert method.functional in str(error)
        else:
            methods.append(method)
    return methods


def get_libxc_flags(code):
    """Return the flags of each component of `code`, from libxc's C interface."""
    library = ctypes.CDLL(libxc._itrf._name)
    library.xc_func_get_info.restype = ctypes.c_void_p
    functional = libxc.XCFunctionalCache(code)
    return [
        library.xc_func_info_get_flags(ctypes.c_void_p(library.xc_func_get_info(component)))
        for component in functional.xc_objs
    ]


def test_every_pyscf_functional_is_complete_or_rejected():
    energy_flag = 1 << 0
    three_dimensional_flag = 1 << 7
    methods = list_accepted_methods(PYSCF_NAMES)
    assert len(methods) > 250
    for method in methods:
        code = get_xc_code(method.functional)
        assert get_xc_signature(code) == get_xc_signature(method.functional)
        component_flags = get_libxc_flags(code)
        assert all(flags & energy_flag and flags & three_dimensional_flag for flags in component_flags), code
        # PySCF must neither add a correction of its own nor disable VV10.
        assert pyscf_dispersion.parse_dft(code)[1:] == ("", None)
        components = " ".join(get_component_names(code))
        assert not re.search(r"3C|VDW|RVV10", components)
        assert (get_dispersion_correction(method).kind != "none") == bool(
            re.search(r"_D3?\b|CF22D", components)
        ), code
        assert libxc.is_nlc(code) == bool(re.search(r"VV10|_V\b|GAS22", components)), code
        # Engines receive the resolved method, and must derive the same correction from it.
        assert get_dispersion_correction(resolve_method(method)) == get_dispersion_correction(method)


def test_pyscf_dispersion_corrected_names_have_correction_or_are_rejected():
    names = [*pyscf_dispersion._white_list, *pyscf_dispersion._black_list]
    methods = list_accepted_methods([*names, *(re.sub("[-_]", "", name) for name in names)])
    assert {get_dispersion_correction(method).kind for method in methods} == {"chg", "d3zero"}


@pytest.mark.parametrize("kind", ["d3bj", "d3zero", "d4"])
def test_dispersion_parameters_match_functional(kind):
    functional_by_parameter_set = {"bhlyp": "bhandhlyp", "wb97x-2008": "wb97x", "wb97x": "wb97x-d3"}
    methods = list_accepted_methods(PYSCF_NAMES, kind)
    assert len(methods) > 60
    for method in methods:
        parameter_set = get_dispersion_correction(method).parameter_set
        code = get_xc_code(method.functional)
        assert not libxc.is_nlc(code)
        parametrised_code = get_xc_code(functional_by_parameter_set.get(parameter_set, parameter_set))
        if parameter_set in ("b3lyp", "mpw1lyp", "tpss0"):  # libxc has these in several forms
            assert libxc.hybrid_coeff(code) == pytest.approx(libxc.hybrid_coeff(parametrised_code))
        else:
            assert get_xc_signature(code) == get_xc_signature(parametrised_code)


def test_dftd3_stores_wb97x_d3_parameters_under_wb97x():
    parameters = tomllib.loads((files("dftd3") / "parameters.toml").read_text())["parameter"]
    assert parameters["wb97x"]["d3"]["zero"]["doi"] == "10.1021/ct300715s"


def test_wb97x_uses_d4_parameters_of_2008_functional():
    benzene = molecule("C6H6")
    method = Method(functional="wb97x", dispersion="d4")
    energy, _ = compute_dispersion(method, benzene.numbers, benzene.positions / BOHR_ANGSTROM, 0)
    assert energy == pytest.approx(-0.0014, abs=1e-4)


@pytest.mark.parametrize(
    ("functional", "expected_energy", "expected_gradient"),
    [
        ("wB97X-D", -0.00372137, [-2.223784e-4, 1.702349e-4, -8.88578e-5]),
        ("B97-D", -0.00972071, [-3.8604e-4, 1.89773e-3, -3.1009e-4]),
    ],
)
def test_d2_terms_agree_with_psi4(functional, expected_energy, expected_gradient):
    energy, gradient = compute_dispersion(Method(functional=functional), *CLUSTER, 0)
    assert energy == pytest.approx(expected_energy, abs=3e-8)
    assert gradient[3] == pytest.approx(expected_gradient, abs=1e-8)


@pytest.mark.parametrize(("functional", "expected"), [("ωB97X‐D", -76.362448), ("LC-wHPBE", -76.334766)])
def test_literature_names_reproduce_psi4_energy(functional, expected):
    # The tuned engine's auxiliary basis shifts a total energy by more than the tolerance.
    recipe = Recipe(method={"functional": functional, "basis": "6-31g", "engine": "pyscf"})
    engine = make_engine(WATER[0], recipe, Resources())
    assert engine.run_scf(WATER[1]).energy == pytest.approx(expected, abs=4e-5)


def test_element_without_d2_coefficients_is_rejected():
    method = Method(functional="wb97xd", basis="def2-svp")
    assert find_element_problem(["C", "I"], method) is None
    assert "has Pt, which the dispersion term" in find_element_problem(["C", "Pt"], method)


@pytest.mark.parametrize(
    ("functional", "dispersion", "message"),
    [
        *((name, "none", "composite") for name in ("b973c", "B97-3c", "r2SCAN-3c", "PBEh-3c", "wB97X-3c")),
        *((name, "none", "MP2") for name in ("B2PLYP", "PBE0-2", "wB97X-2", "DSD-PBEP86", "PBE0-DH")),
        *((name, "none", "method.dispersion") for name in ("B3LYP-D3(BJ)", "b3lypd3", "PBE-D", "pbe0-d4")),
        *((name, "none", "VV10") for name in ("wB97X-D3BJ", "wB97M-D4", "SCAN-rVV10")),
        ("beef-vdw", "none", "vdW-DF"),
        ("lda", "none", "only an exchange"),
        ("pbe-pbe0", "none", "no functional"),
        ("0.9*wb97xd+0.1*hf", "none", "modified form"),
        *(("wb97x", kind, "none or d4") for kind in ("d3bj", "d3zero")),
        *((name, "d4", "to none$") for name in ("wb97xd", "wb97x-v", "hyb_gga_xc_wb97x_v", "bhandh")),
    ],
)
def test_functional_rejection_message_states_reason(functional, dispersion, message):
    with pytest.raises(InputError, match=message):
        check_method(Method(functional=functional, dispersion=dispersion))


@pytest.mark.parametrize(
    ("spelling", "code"),
    [
        ("LC-ωPBE", "lc_wpbe"),
        ("M06–2X", "m062x"),
        ("B98", "sb98_2c"),
        ("B97-1P", "b97_1p"),
        ("0.25*HF + 0.75*PBE, PBE", "0.25*hf+0.75*pbe,pbe"),
    ],
)
def test_spellings_resolve_to_one_functional(spelling, code):
    assert get_xc_signature(resolve_method(Method(functional=spelling)).functional) == get_xc_signature(code)
