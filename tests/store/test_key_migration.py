"""Migration of a project whose keys are canonical SMILES of another RDKit or qcflow release."""

import subprocess
import sys
from pathlib import Path

import fake_workflow
import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers

import qcflow
from qcflow.molecules.bonds import describe_structure_change, parse_smiles_with_hydrogens
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.recipe import load_recipe
from qcflow.store import key_migration
from qcflow.store.atom_mapping import convert_record_smiles
from qcflow.store.project import Project
from qcflow.store.records import RecordStore
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import write_results
from qcflow.store.rows import InputRow

LAMBDA = load_recipe("lambda")
HOLE = load_recipe("lambda-hole")
OLD_STYRYLTHIOPHENE = "c1ccc(/C=C/c2cccs2)cc1"


def add_computed_row(smiles, row_id="", recipe=LAMBDA):
    """Add a row and its record, as would a release in which `smiles` is canonical."""
    project = Project.open_or_create(Path("p"))
    project.add_rows(recipe, [InputRow("list.csv", 2, row_id, smiles, {}, None, smiles, 5, None)])
    record = fake_workflow.compute_fake_record(RecordStore(project.path, recipe.key, smiles), recipe, None)
    write_results(ProjectResults(project))
    return record


@pytest.mark.parametrize("row_id", ["", "A"])
def test_record_with_old_canonical_smiles_is_neither_recomputed_nor_duplicated(invoke_cli, row_id):
    assert canonicalize_smiles(OLD_STYRYLTHIOPHENE) != OLD_STYRYLTHIOPHENE
    add_computed_row(OLD_STYRYLTHIOPHENE, row_id)
    expected = qcflow.results("p").assign(canonical_smiles=canonicalize_smiles(OLD_STYRYLTHIOPHENE))
    Path("list.csv").write_text(f"id,smiles\n{row_id},{OLD_STYRYLTHIOPHENE}\n")
    assert "Nothing to compute" in invoke_cli("run list.csv -o p")
    assert qcflow.results("p").equals(expected)
    assert len(list(Path("p/records").rglob("*.json"))) == 1


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("recipes", [(LAMBDA, HOLE), (HOLE, LAMBDA)])
def test_more_complete_of_duplicate_records_is_kept(invoke_cli, recipes, is_imported):
    for smiles, recipe in zip(("OCC", "C(C)O"), recipes, strict=True):
        add_computed_row(smiles, smiles, recipe)
    if is_imported:
        table = qcflow.import_dataset(qcflow.export("p", "d.jsonl"), "other")
    else:
        assert "Nothing to compute" in invoke_cli("retry p")
        table = qcflow.results("p")
        assert len(list(Path("p/backup").rglob("*.json"))) == 1
    assert sorted(table.id) == ["C(C)O", "OCC"]
    assert (set(table.canonical_smiles), set(table.status)) == ({"CCO"}, {"done"})
    assert table.lambda_e_ev.notna().all()


def test_interrupted_key_migration_completes_on_next_run(invoke_cli, monkeypatch):
    add_computed_row("OCC")
    with monkeypatch.context() as patch:
        patch.delattr(Project, "append_entry")
        with pytest.raises(AttributeError):
            key_migration.rekey_project(Project(Path("p")))
    assert list(qcflow.results("p").status) == ["done"]
    assert "Nothing to compute" in invoke_cli("run CCO -o p")
    assert list(qcflow.results("p").canonical_smiles) == ["CCO"]


def test_large_project_is_canonicalised_only_after_upgrade(invoke_cli, monkeypatch):
    canonicalised_smiles = []
    monkeypatch.setattr(key_migration, "_MAX_UNCACHED_MOLECULES", 0)
    monkeypatch.setattr(
        key_migration, "canonicalize_smiles", lambda smiles: canonicalised_smiles.append(smiles) or smiles
    )
    invoke_cli("run O N -o p")
    invoke_cli("run C -o p")
    assert canonicalised_smiles == []
    monkeypatch.setattr(key_migration, "compute_identity_key", lambda: "upgraded")
    for _ in range(2):
        invoke_cli("run C -o p")
    assert canonicalised_smiles == ["N", "O"]


@pytest.mark.parametrize(
    ("old_smiles", "new_smiles"),
    [
        ("C/C=C\\c1ccc(/C=C/C)cc1", "C/C=C/c1ccc(/C=C\\C)cc1"),
        ("C/C=C\\C1=CC=C(/C=C/C)C2=C1N=S=N2", "C/C=C/c1ccc(/C=C\\C)c2nsnc12"),
        ("C/C=C/C1=CC=C(/C=C\\C)C2=C1N=S=N2", "C/C=C/c1ccc(/C=C\\C)c2nsnc12"),
        ("C[B-]1(C)Oc2cccc3ccc[n+]1c23", "CB(C)Oc1cccc2cccnc12"),
    ],
)
def test_positions_are_reordered_for_equivalent_smiles(invoke_cli, old_smiles, new_smiles):
    record = add_computed_row(old_smiles)
    mol = parse_smiles_with_hydrogens(old_smiles)
    rdDistGeom.EmbedMolecule(mol, randomSeed=1)
    rdForceFieldHelpers.MMFFOptimizeMolecule(mol)
    record.neutral.positions_angstrom = mol.GetConformer().GetPositions().tolist()
    converted_record = convert_record_smiles(record, new_smiles)
    positions = np.array(converted_record.neutral.positions_angstrom)
    new_mol = parse_smiles_with_hydrogens(new_smiles)
    first_atoms, second_atoms = Chem.GetAdjacencyMatrix(new_mol).nonzero()
    assert np.linalg.norm(positions[first_atoms] - positions[second_atoms], axis=1).max() < 1.8
    assert describe_structure_change(new_mol, positions) is None


def test_atoms_are_mapped_between_chelates_with_different_donor_bonds(invoke_cli):
    opposite_donors = "C1=CC2=NC1=Cc1ccc3[n]1[Zn][n]1c(ccc1=CC1=NC(=C3)C=C1)=C2"
    adjacent_donors = "C1=CC2=NC1=Cc1ccc3[n]1[Zn][n]1c(ccc1=C3)=CC1=NC(=C2)C=C1"
    record = add_computed_row(opposite_donors)
    atom_count = len(record.symbols)
    record.neutral.lumo_weights = list(range(atom_count))
    atom_order = convert_record_smiles(record, adjacent_donors).neutral.lumo_weights
    old_adjacency, new_adjacency = (
        Chem.GetAdjacencyMatrix(parse_smiles_with_hydrogens(smiles))
        for smiles in (opposite_donors, adjacent_donors)
    )
    is_ligand_atom = np.array([record.symbols[index] != "Zn" for index in atom_order])
    assert sorted(atom_order) == list(range(atom_count))
    assert (old_adjacency[np.ix_(atom_order, atom_order)] == new_adjacency)[
        np.ix_(is_ligand_atom, is_ligand_atom)
    ].all()


def test_identity_key_covers_every_module_that_canonicalisation_imports():
    script = (
        "import sys, qcflow; initial = set(sys.modules); import qcflow.molecules.identity; "
        "print(*(sys.modules[name].__file__ for name in set(sys.modules) - initial "
        "if name.startswith('qcflow.')), sep='\\n')"
    )
    imported_paths = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    unhashed_paths = set(imported_paths) - set(map(str, key_migration.list_identity_sources()))
    assert any(path.endswith("chelates.py") for path in imported_paths)
    assert all(path.endswith("errors.py") for path in unhashed_paths), unhashed_paths
