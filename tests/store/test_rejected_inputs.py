"""Saved results of molecules and methods that an earlier version computed and this version rejects."""

from pathlib import Path

import fake_workflow
import pytest

import qcflow
from qcflow.errors import InputError
from qcflow.molecules.bonds import parse_smiles_with_hydrogens
from qcflow.recipe import Method, Recipe
from qcflow.runners.runner import find_pending_parts
from qcflow.store.project import Project
from qcflow.store.results import ProjectResults
from qcflow.store.rows import InputRow

OCTAHEDRAL_SMILES = "C[S@OH1]([Br])(N)(O)(F)Cl"


@pytest.fixture(autouse=True)
def fake_workflow_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_workflow.patch_runner_in_process(monkeypatch)


def save_project(recipe, molecules_by_smiles):
    """Write rows and records of revision 3 without the current validation, and return the table."""
    project = Project.open_or_create(Path("saved"))
    rows = [
        InputRow(
            "",
            line,
            f"row{line}",
            smiles,
            {},
            None,
            molecule,
            parse_smiles_with_hydrogens(molecule).GetNumAtoms(),
            None,
        )
        for line, (smiles, molecule) in enumerate(molecules_by_smiles.items())
    ]
    project.add_rows(recipe, rows)
    for molecule in molecules_by_smiles.values():
        record_store = ProjectResults(project).get_record_store(molecule)
        record_store.save_record(
            fake_workflow.compute_fake_record(record_store, recipe, None).model_copy(
                update={"protocol_revision": 3}
            )
        )
    return qcflow.results("saved")


@pytest.mark.parametrize(
    ("method", "molecules_by_smiles"),
    [
        (
            Method(),
            {"F/C=C=C=C/F": "FC=C=C=CF", r"F/C=C=C=C\F": "FC=C=C=CF", OCTAHEDRAL_SMILES: OCTAHEDRAL_SMILES},
        ),
        (Method(functional="lda"), {"OC": "CO"}),
        (Method(basis="gth-dzvp"), {"OC": "CO"}),
    ],
)
def test_import_keeps_results_of_rejected_molecules_and_methods(method, molecules_by_smiles):
    expected = save_project(Recipe(method=method), molecules_by_smiles)
    actual = qcflow.import_dataset(qcflow.export("saved", "saved.jsonl"), "imported")
    assert set(expected.status) == {"done"}
    assert actual.equals(expected)


def test_retry_rejects_unsupported_method_and_keeps_records():
    expected = save_project(Recipe(method=Method(functional="lda")), {"CO": "CO"})
    with pytest.raises(InputError, match="'lda'"):
        qcflow.retry("saved", cause="stale", quiet=True)
    assert qcflow.results("saved").equals(expected)


def test_stale_record_of_rejected_molecule_is_not_recomputed(capsys):
    save_project(Recipe(), {OCTAHEDRAL_SMILES: OCTAHEDRAL_SMILES, "CBr": "CBr"})
    assert list(find_pending_parts(ProjectResults(Project(Path("saved"))))) == ["CBr"]
    table = qcflow.retry("saved", cause="stale", quiet=True)
    assert ["stale" in flags for flags in table["flags"]] == [True, False]
    assert "keeps its stale record" in capsys.readouterr().err
