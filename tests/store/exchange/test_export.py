import ase.db
import ase.io
import fake_workflow
import numpy as np
import pandas
import pytest
from rdkit import Chem

import qcflow
from qcflow.errors import InputError
from qcflow.recipe import load_recipe
from qcflow.store.project import Project
from qcflow.store.records import RecordStore
from qcflow.units import HARTREE_EV

RECIPE = load_recipe("lambda")
SMILES = "F/C=C\\F"
SPECIAL_TEXT_CELLS = {
    "note": 'a "quoted"\n\n$$$$\nλ \\ {line}',
    "truth": "T",
    "vector": "1 2 3",
    "formula": "=1+1",
    "marked": "_JSON [",
    "Lattice": "cubic",
    "energy": "high",
    "state": "solid",
    "odd <name>": "it's",
    "PCE": "good",
}


@pytest.fixture
def project_directory(tmp_path, row_factory, monkeypatch):
    """A project with one done molecule, one whose anion failed, and one pending molecule."""
    fake_workflow.set_faults(monkeypatch, {"O electron": "scf"})
    project = Project.open_or_create(tmp_path / "project")
    project.add_rows(
        RECIPE,
        [
            row_factory("007", SMILES, **SPECIAL_TEXT_CELLS),
            row_factory("water", "O"),
            row_factory("pending", "N"),
        ],
    )
    for smiles in (SMILES, "O"):
        fake_workflow.compute_fake_record(RecordStore(project.path, RECIPE.key, smiles), RECIPE, None)
    return project.path


EXPECTED_FRAMES = [
    ("007", "neutral"),
    ("007", "cation"),
    ("007", "anion"),
    ("water", "neutral"),
    ("water", "cation"),
]


def load_anion_positions(project_directory):
    return np.array(
        RecordStore(project_directory, RECIPE.key, SMILES).load_record().ions["electron"].positions_angstrom
    )


def test_csv_and_parquet_exports_match_results(project_directory, tmp_path):
    parquet_table = pandas.read_parquet(qcflow.export(project_directory, tmp_path / "new" / "out.parquet"))
    pandas.testing.assert_frame_equal(parquet_table, qcflow.results(project_directory))
    assert parquet_table.iloc[0][list(SPECIAL_TEXT_CELLS)].to_dict() == SPECIAL_TEXT_CELLS
    csv_table = pandas.read_csv(qcflow.export(project_directory, tmp_path / "out.CSV"), dtype={"id": str})
    assert list(csv_table.id) == ["007", "water", "pending"]
    assert csv_table.formula[0] == "'=1+1"
    np.testing.assert_allclose(csv_table.lambda_e_ev, parquet_table.lambda_e_ev, atol=1e-6)


def test_extxyz_export_preserves_geometries_and_text(project_directory, tmp_path):
    frames = ase.io.read(qcflow.export(project_directory, tmp_path / "out.extxyz"), ":")
    assert [(frame.info["id"], frame.info["state"]) for frame in frames] == EXPECTED_FRAMES
    info = frames[2].info
    assert (info["smiles"], info["total_charge"], info["multiplicity"]) == (SMILES, -1, 2)
    assert set(SPECIAL_TEXT_CELLS.values()) <= {value for value in info.values() if isinstance(value, str)}
    assert frames[2].get_potential_energy() == pytest.approx(-99.7 * HARTREE_EV)
    np.testing.assert_allclose(frames[2].positions, load_anion_positions(project_directory), atol=1e-7)


def test_sdf_export_preserves_geometries_and_properties(project_directory, tmp_path):
    mols = list(
        Chem.SDMolSupplier(str(qcflow.export(project_directory, tmp_path / "out.sdf")), removeHs=False)
    )
    assert [(mol.GetProp("_Name"), mol.GetProp("state")) for mol in mols] == EXPECTED_FRAMES
    assert mols[2].GetProp("note") == SPECIAL_TEXT_CELLS["note"].replace("\n", " ")
    assert mols[2].GetProp("odd -name-") == "it's"
    assert float(mols[2].GetProp("lambda_h_ev")) == pytest.approx(0.01 * HARTREE_EV)
    np.testing.assert_allclose(
        mols[2].GetConformer().GetPositions(), load_anion_positions(project_directory), atol=1e-4
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_ase_database_export_replaces_existing_database(project_directory, tmp_path):
    for _ in range(2):
        database_path = qcflow.export(project_directory, tmp_path / "out.db")
    database = ase.db.connect(database_path)
    assert [(entry.data["id"], entry.state) for entry in database.select()] == EXPECTED_FRAMES
    assert database.count(molecule_id="water") == 2
    entry = database.get(state="anion")
    assert (entry.data["note"], entry.data["input_state"]) == (SPECIAL_TEXT_CELLS["note"], "solid")
    np.testing.assert_allclose(entry.positions, load_anion_positions(project_directory))


@pytest.mark.parametrize(
    "file_name", ["results.csv", "results-next.csv", "records/out.sdf", "out.pdf", "../link.csv"]
)
def test_export_rejects_reserved_paths_and_unknown_formats(project_directory, file_name):
    (project_directory.parent / "link.csv").symlink_to(project_directory / "results.csv")
    with pytest.raises(InputError, match="cannot export"):
        qcflow.export(project_directory, project_directory / file_name)
    assert not (project_directory / file_name).exists()


def test_export_without_geometry_raises_and_keeps_existing_file(tmp_path, row_factory):
    Project.open_or_create(tmp_path).add_rows(RECIPE, [row_factory("a", "C")])
    (tmp_path / "out.sdf").write_text("earlier")
    with pytest.raises(InputError, match="no relaxed geometry"):
        qcflow.export(tmp_path, tmp_path / "out.sdf")
    assert (tmp_path / "out.sdf").read_text() == "earlier"
