import fake_workflow
import numpy as np
import pandas
import pytest

import qcflow
from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.data.splits import (
    compute_split_keys,
    make_holdout_split,
    make_kfold_splits,
    sample_rows_by_key,
)


@pytest.fixture
def csv_writer(tmp_path):
    def write_csv(text, name="data.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_csv


def test_unusable_rows_are_dropped_and_counted(csv_writer):
    data = ml.load_data(
        csv_writer(
            "smiles,status,a,b\nOCC,done,1,2\nCCO,partial,−1.5,\nCC,failed,9,9\nCCC,pending,,\n"
            "C1CC,done,1,1\nCCN,done,NA,\nCCF,done,0,25,1\n"
        ),
        ["a", "b"],
    )
    assert list(data.smiles) == ["CCO", "CCO"]
    np.testing.assert_array_equal(data.y, [[1, 2], [-1.5, np.nan]])
    assert data.format_summary().startswith("2 rows of 1 molecule; dropped 5 (1 failed, 1 pending, ")
    assert data.dropped_counts["without a label"] == data.dropped_counts["unreadable"] == 1


def test_flag_excludes_only_affected_targets(csv_writer):
    targets = ["lambda_h_ev", "lambda_e_ev"]
    path = csv_writer(
        "smiles,flags,lambda_h_ev,lambda_e_ev\nCC,negative_half_h,1,2\nCCC,imaginary_mode,3,4\nCCO,trimmed,5,6\n"
    )
    data = ml.load_data(path, targets)
    np.testing.assert_array_equal(data.y, [[np.nan, 2], [5, 6]])
    assert data.format_summary().endswith("dropped 1 (1 flagged); excluded 1 flagged value of lambda_h_ev.")
    assert np.isfinite(ml.load_data(path, targets, keep_flagged=True).y).sum() == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("smiles;y\nCC;0,25\n", "line 2: y is '0,25'.*with a point"),
        ("smiles,y\nCC,1\nCCC,0.3 eV\n", "line 3: y is '0.3 eV', which is not a number"),
        ("smiles,y\nCC,inf\n", "not a number"),
        ("smiles,lambda\nCC,1\n", "no column 'y'.*it has lambda"),
    ],
)
def test_invalid_labels_raise_input_error(csv_writer, text, message):
    with pytest.raises(InputError, match=message):
        ml.load_data(csv_writer(text), "y")


def test_level_of_theory_is_normalised(csv_writer):
    text = "smiles,y,Level of theory\nCC,1,B3LYP/6-31G(d)\nCO,2,b3lypg/6-31g*\n"
    assert ml.load_data(csv_writer(text, "one.csv"), "y").levels == ["b3lypg/6-31g*"]
    with pytest.raises(InputError, match="--mix-levels"):
        ml.load_data(csv_writer(text + "CN,3,PBE0/6-31G*\n", "two.csv"), "y")


def test_different_levels_require_mix_levels(csv_writer):
    def write_level_table(level, name):
        return csv_writer(f"smiles,y,level_of_theory\nCC,1,{level}\n", name)

    assert (
        len(
            ml.load_data(
                [write_level_table("pbe0/sto-3g", "a.csv"), write_level_table("PBE0/STO-3G", "b.csv")], "y"
            )
        )
        == 2
    )
    for tables in (
        [write_level_table("hf", "c.csv"), write_level_table("pbe0", "d.csv")],
        [write_level_table("", "e.csv"), write_level_table("", "f.csv")],
    ):
        with pytest.raises(InputError, match="--mix-levels"):
            ml.load_data(tables, "y")
        assert len(ml.load_data(tables, "y", mix_levels=True).levels) == 2


def test_project_is_loaded_from_records(tmp_path, monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    fake_workflow.set_faults(monkeypatch, {"CCO neutral": "scf"})
    results = qcflow.run(["c1ccsc1", "CCO", "C1CC"], tmp_path / "p", quiet=True)
    data = ml.load_data(tmp_path / "p", "lambda_h_ev", keep_flagged=True)
    assert data.y.tolist() == [[results["lambda_h_ev"][0]]]
    assert data.dropped_counts == {"failed": 1, "rejected": 1}
    assert data.levels == ["b3lypg/3-21g*"]


def test_sha256_depends_on_labels_and_ignores_other_columns(table):
    original_hash = ml.load_data(table, "hole").sha256
    assert ml.load_data(table.assign(note="x"), "hole").sha256 == original_hash
    table.loc[3, "hole"] += 1e-6
    assert ml.load_data(table, "hole").sha256 != original_hash


@pytest.mark.parametrize("split", ["random", "scaffold", "group"])
def test_train_and_test_sets_share_no_key(table, split):
    table_with_duplicates = pandas.concat([table, table.head(40)])
    keys = compute_split_keys(
        list(table_with_duplicates["smiles"]),
        split,
        list(table_with_duplicates["core"]) if split == "group" else None,
    )
    splits = make_kfold_splits(keys, 5, seed=1)
    assert sorted(np.concatenate([test_indices for _, test_indices in splits])) == list(range(140))
    for train_indices, test_indices in [*splits, make_holdout_split(keys, 0.2, seed=1)]:
        assert len(train_indices) + len(test_indices) == 140 and 10 < len(test_indices) < 45
        for column in (keys, table_with_duplicates["smiles"].to_numpy()):
            assert not set(column[train_indices]) & set(column[test_indices])


def test_scaffold_keys_ignore_substituents_and_overlapping_groups_merge():
    assert len(set(compute_split_keys(["Nc1ccccc1", "Fc1ccccc1", "c1ccsc1"], "scaffold"))) == 2
    assert list(compute_split_keys(["C", "CC", "CC", "CCC", "O"], "group", list("aabbc"))) == list("aaaac")
    with pytest.raises(InputError, match="too few scaffolds"):
        make_holdout_split(compute_split_keys(["CC", "CCC"], "scaffold"), 0.2, 0)


def test_samples_are_nested_and_split_ignores_row_order(table):
    keys = table["smiles"].to_numpy(object)
    assert set(sample_rows_by_key(keys, 10, 0)) < set(sample_rows_by_key(keys, 30, 0))
    test_key_sets = [
        set(ordered_keys[make_holdout_split(ordered_keys, 0.2, seed)[1]])
        for ordered_keys, seed in [(keys, 0), (keys[::-1], 0), (keys, 1)]
    ]
    assert test_key_sets[0] == test_key_sets[1] != test_key_sets[2]


def test_stereoisomers_share_split_key():
    smiles = ["C/C=C/C=O", "C/C=C\\C=O", "CC=CC=O", "C[C@H](F)Cl", "C[C@@H](F)Cl", "CCO"]
    assert pandas.factorize(compute_split_keys(smiles, "random"))[0].tolist() == [0, 0, 0, 1, 1, 2]
    assert compute_split_keys(smiles, "group", list("abcdef")).tolist() == list("aaaddf")
