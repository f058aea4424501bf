"""Protocols, flags and outliers in the tables that labels are read from."""

import shutil
from pathlib import Path

import fake_workflow
import numpy as np
import pandas
import pytest
from dft import DATA_DIRECTORY

import qcflow
from qcflow import ml
from qcflow.errors import InputError
from qcflow.loop import run_loop
from qcflow.ml.data.outliers import require_no_outliers
from qcflow.recipe import Recipe, Relaxation, Spectrum

DATASET = pandas.read_csv(Path(__file__).parents[3] / "datasets/results.csv")
TARGET = "lambda_h_ev"
BOTH_RECIPES_PATTERN = r"'lambda'.*'lambda-stationary'"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_workflow.patch_runner_in_process(monkeypatch)


def run_project(name, recipe, smiles="c1ccsc1"):
    return qcflow.run([smiles], name, recipe, quiet=True)


def write_file(text, name="data.csv"):
    Path(name).write_text(text)
    return name


def test_different_recipes_are_rejected_for_every_source_type():
    frames = [run_project("a", "lambda"), run_project("b", "lambda-stationary")]
    for name in "ab":
        qcflow.export(name, f"{name}.parquet")
    for sources in (["a", "b"], ["a/results.csv", "b"], ["a.parquet", "b.parquet"], frames):
        with pytest.raises(InputError, match=f"{BOTH_RECIPES_PATTERN}.*curvature = none.*Give only one"):
            ml.load_data(sources, TARGET)
        assert "pooled the recipes" in ml.load_data(sources, TARGET, mix_levels=True).format_summary()


def test_project_with_two_tables_requires_recipe():
    run_project("p", "lambda")
    run_project("p", "lambda-stationary", "c1ccoc1")
    with pytest.raises(InputError, match=f"{BOTH_RECIPES_PATTERN}.*--recipe"):
        ml.load_data("p", TARGET)
    with pytest.raises(InputError, match=f"{BOTH_RECIPES_PATTERN}.*--recipe"):
        run_loop(["CCO"], "p", 1, rounds=1)
    assert list(ml.load_data("p", TARGET, recipe="lambda-stationary").smiles) == ["c1ccoc1"]
    assert len(ml.load_data("p", TARGET, mix_levels=True)) == 2


def test_recipe_selects_rows_of_concatenated_table():
    path = write_file("smiles,y,Recipe\nCC,1,lambda\nCO,2,Lambda-Stationary\nCN,3,LAMBDA-hole.\nCF,4,mine\n")
    with pytest.raises(InputError, match=f"{BOTH_RECIPES_PATTERN}.*--recipe"):
        ml.load_data(path, "y")
    data = ml.load_data(path, "y", recipe="lambda")
    assert data.y.ravel().tolist() == [1, 3]
    assert "2 of another recipe" in data.format_summary()
    assert ml.load_data(path, "y", recipe="mine").y.tolist() == [[4]]
    with pytest.raises(InputError, match="no results for the recipe 'acceptor-trimmed'"):
        ml.load_data(path, "y", recipe="acceptor-trimmed")


def test_recipes_are_compared_by_settings_if_available():
    run_project("default", "lambda")
    run_project("renamed", Recipe(name="mine", carriers=["hole"]))
    qcflow.export("renamed", "mine.csv")
    assert len(ml.load_data(["default", "renamed"], TARGET)) == 2
    assert len(ml.load_data(["mine.csv", "renamed"], TARGET)) == 2
    run_project("same-name", Recipe(name="lambda", relaxation=Relaxation(curvature="none")))
    unnamed_results = [
        run_project("c", Recipe()),
        run_project("d", Recipe(relaxation=Relaxation(curvature="none"))),
    ]
    for sources in (["default", "same-name"], ["default", "same-name/results.csv"], unnamed_results):
        with pytest.raises(InputError, match="not comparable"):
            ml.load_data(sources, TARGET)


def test_spectrum_settings_are_compared_only_for_spectral_targets():
    run_project("full", "acceptor")
    run_project("tda", Recipe(name="tda", spectrum=Spectrum(tda=True)))
    assert len(ml.load_data(["full", "tda"], TARGET)) == 2
    with pytest.raises(InputError, match=r"tda = false.*tda = true"):
        ml.load_data(["full", "tda"], "s1_ev")


def test_evaluate_and_run_loop_reject_added_data_of_another_recipe():
    stationary_table = DATASET[40:80].assign(recipe="lambda-stationary")
    with pytest.raises(InputError, match=BOTH_RECIPES_PATTERN):
        ml.evaluate(DATASET[:40], TARGET, augment=stationary_table)
    stationary_table.to_csv("stationary.csv", index=False)
    with pytest.raises(InputError, match=BOTH_RECIPES_PATTERN):
        run_loop(["CCO"], "p", 1, rounds=1, data="stationary.csv")


def test_summary_reports_unstated_recipes_and_missing_targets():
    table_without_recipe = pandas.DataFrame(
        {"smiles": ["CC"], "Lambda_H (eV)": [0.3], "Level of theory": "B3LYP/3-21G*"}
    )
    data = ml.load_data([DATASET[1:2], table_without_recipe], [TARGET, "homo_ev"])
    assert data.y[1, 0] == 0.3
    assert (
        "DataFrame 2 has no column homo_ev; pooled the recipes 'lambda', none stated (1 row)"
        in data.format_summary()
    )


@pytest.mark.parametrize(
    ("target", "flags_heading", "flag"),
    [
        ("lambda_e_ev", "Flags", "saddle_followed_e;bond_stretched_e"),
        ("Lambda_e_eV", "flags", "bond_stretched_e"),
        ("λe (meV)", "QC flag", "unbound_anion, BOND_STRETCHED_E"),
        ("Electron reorganisation energy", "FLAGS", "large_twist_e bond_stretched_e"),
        ("EA vertical", "flags", "Bond stretched e"),
        ("y", "flags", "bond_stretched_e"),
    ],
)
def test_flags_apply_in_any_spelling(target, flags_heading, flag):
    path = write_file(f'smiles,{target},{flags_heading}\nCC,2.4,"{flag}"\nCO,0.3,unbound_anion\n')
    data = ml.load_data(path, target)
    assert data.y.tolist() == [[0.3]]
    assert data.dropped_counts == {"flagged": 1}


@pytest.mark.parametrize("target", ["Lambda_H_eV", "λh", "HOMO (eV)", "measured"])
def test_anion_flag_keeps_other_targets(target):
    path = write_file(f"smiles,{target},lambda_e_ev,Flags,Status\nCC,1,2,bond_stretched_e,\nCO,1,2,,FAILED\n")
    assert ml.load_data(path, target).y.tolist() == [[1]]


@pytest.mark.parametrize(
    ("scale", "outliers"),
    [
        (1, [450.0]),
        (1, [-999]),
        (1, [-1]),
        (1, [38.6]),
        (1, [-999] * 20 + [450]),
        (1, np.linspace(200, 900, 25)),
        (1000, [0.45]),
        (1000, [-999]),
        (1000, [9999]),
    ],
)
def test_outlier_error_names_source_line(scale, outliers):
    table = DATASET[["smiles", TARGET]].dropna()[:60].reset_index(drop=True)
    table[TARGET] *= scale
    table.loc[10 : 9 + len(outliers), TARGET] = outliers
    table.to_csv("data.csv", index=False)
    with pytest.raises(InputError, match=f"data.csv, line 12: {TARGET} is {outliers[0]:g}.*--keep-outliers"):
        ml.load_data("data.csv", TARGET)
    assert len(ml.load_data("data.csv", TARGET, keep_outliers=True)) == 60


def test_isolated_zero_is_detected_as_sentinel():
    values = np.append(np.linspace(-7.5, -5, 30), 0)
    with pytest.raises(InputError, match="line 30: homo_ev is 0,"):
        require_no_outliers("homo_ev", values, [f"line {index}" for index in range(31)])


def test_heavy_tails_are_not_outliers():
    rng = np.random.default_rng(0)
    columns = [values.to_numpy() for _, values in DATASET.select_dtypes("number").items()]
    columns += [rng.lognormal(0, 2, 200), 10 ** rng.uniform(-8, 1, 200), rng.integers(-1, 2, 200) * 1.0]
    error_messages = []
    for index, values in enumerate(columns):
        for sample in (values, *(rng.choice(values, 60, replace=False) for _ in range(10))):
            try:
                require_no_outliers(f"column {index}", sample, [""] * len(sample))
            except InputError as error:
                error_messages.append(str(error))
    assert error_messages == []


def test_duplicate_heading_is_rejected():
    with pytest.raises(InputError, match=r"columns 2 \('y'\), 3 \('y'\); rename"):
        ml.load_data(write_file("smiles,y,y\nCC,1,2\n"), "y")
    with pytest.raises(InputError, match="'Gap' and 'GAP'"):
        ml.load_data(write_file("smiles,Gap,GAP\nCC,1,2\n"), "gap")
    assert ml.load_data(write_file("smiles,y,y_2,note,note\nCC,1,2,a,b\n"), "y").y.tolist() == [[1]]


@pytest.mark.parametrize("name", ["mine", "custom", "lambda"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".sdf"])
def test_exports_with_same_recipe_name_are_compared_by_settings(name, suffix):
    for directory, curvature in (("a", "none"), ("b", "frequencies"), ("c", "none")):
        run_project(directory, Recipe(name=name, relaxation=Relaxation(curvature=curvature)))
        qcflow.export(directory, directory + suffix)
    with pytest.raises(InputError, match=r"curvature = none.*curvature = frequencies"):
        ml.load_data([f"a{suffix}", f"b{suffix}"], TARGET)
    assert ml.load_data([f"a{suffix}", f"c{suffix}"], TARGET).recipe_names == [name]
    assert "input_recipe_settings" not in qcflow.run(f"a{suffix}", "d", quiet=True)
    assert "recipe_settings" not in qcflow.results("d")


def test_stale_labels_in_old_results_file_are_dropped():
    shutil.copytree(DATA_DIRECTORY / "release_0.2.0/project", "saved")
    from_file, from_project = (ml.load_data(source, TARGET) for source in ("saved/results.csv", "saved"))
    assert from_file.dropped_counts["flagged"] > 0
    assert list(from_file.smiles) == list(from_project.smiles)
