import pytest

from qcflow.errors import InputError
from qcflow.recipe import Recipe, find_builtin_recipes, load_recipe


def test_recipe_keys_match_stored_projects():
    assert load_recipe("lambda").key == "44136fa355b3"
    assert load_recipe("lambda-stationary").key == "ee4c47fcae3d"
    assert load_recipe("acceptor").spectrum.key == "fc23aee97078"


def test_key_depends_only_on_settings_that_affect_energies():
    names_with_default_key = {
        name for name in find_builtin_recipes() if load_recipe(name).key == Recipe().key
    }
    assert names_with_default_key == {"lambda", "lambda-hole", "lambda-electron", "acceptor"}
    assert Recipe(limits={"steps": 5}).key == Recipe().key != Recipe(structure={"seed": 2}).key


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"functional": "B3LYP", "basis": "3-21G(d)"}, {"functional": "b3lypg", "basis": "3-21g*"}),
        ({"dispersion": "D3(BJ)", "engine": "PySCF"}, {"dispersion": "d3bj", "engine": "pyscf"}),
        ({"basis": "6-31G(d)"}, {"basis": "6-31g*"}),
        ({"functional": "ωB97X", "basis": "Def2SVP"}, {"functional": "wb97x", "basis": "def2-svp"}),
    ],
)
def test_method_names_are_normalised(settings, expected):
    assert Recipe(method=settings).method.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("toml_text", "expected_message"),
    [
        ("[method]\nbassis = 'x'", "method.bassis: unknown key"),
        ("carriers = []", "carriers"),
        ("carriers = ['holes']", "'hole' or 'electron'"),
        ("[limits]\nsteps = 0", "limits.steps"),
        ("[method", "not valid TOML"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, toml_text, expected_message):
    (tmp_path / "custom.toml").write_text(toml_text)
    with pytest.raises(InputError, match=expected_message):
        load_recipe(tmp_path / "custom.toml")


def test_unknown_recipe_error_lists_builtin_names():
    with pytest.raises(InputError, match="lambda-stationary"):
        load_recipe("lamda")
