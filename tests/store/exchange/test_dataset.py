import itertools
import json
import signal
import tempfile
import threading
import time
from pathlib import Path

import fake_workflow
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import qcflow
from qcflow.cli import app
from qcflow.errors import InputError
from qcflow.properties import registry
from qcflow.properties.registry import PartSpec, has_part
from qcflow.recipe import Method, Recipe, load_recipe
from qcflow.store.project import Project
from qcflow.store.records import RecordStore
from qcflow.store.rows import InputRow

LAMBDA = load_recipe("lambda")
MOLECULE_LIST_CSV = "id,smiles,note\n007,O,=1+1\nbad,C1CC,λ\nethanol,OCC,-5.2\nduplicate,CCO,\n,N,x\n"
HYPOTHESIS_SETTINGS = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def source_project(tmp_path_factory):
    """Done, rejected, duplicate and partial rows, with a spectrum for ethanol."""
    directory = tmp_path_factory.mktemp("source")
    (directory / "list.csv").write_text(MOLECULE_LIST_CSV, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        fake_workflow.patch_runner_in_process(patch)
        fake_workflow.set_faults(patch, {"N electron": "scf"})
        qcflow.run(directory / "list.csv", directory / "project", quiet=True)
        qcflow.run("OCC", directory / "project", "acceptor", quiet=True)
    return directory / "project"


@pytest.fixture(scope="module")
def dataset_path(source_project):
    return qcflow.export(source_project, source_project.with_name("dataset.jsonl"))


@pytest.fixture
def target_project(tmp_path, monkeypatch):
    fake_workflow.patch_runner_in_process(monkeypatch)
    return tmp_path / "target"


def read_record_files(project_directory):
    return {
        path.relative_to(project_directory): path.read_bytes()
        for path in project_directory.glob("records/*/*/*.json")
    }


def write_edited_dataset(dataset_path, directory, edit_lines):
    lines = [json.loads(line) for line in dataset_path.read_text().splitlines()]
    edit_lines(lines)
    path = directory / "edited.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize("file_name", ["d.jsonl", "d.jsonl.gz", "D.JSONL.GZ"])
def test_import_restores_table_and_records(source_project, target_project, file_name):
    path = qcflow.export(source_project, target_project.with_name(file_name))
    pandas.testing.assert_frame_equal(
        qcflow.import_dataset(path, target_project), qcflow.results(source_project)
    )
    assert (target_project / "results.csv").read_bytes() == (source_project / "results.csv").read_bytes()
    assert read_record_files(target_project) == read_record_files(source_project)
    assert (
        qcflow.export(target_project, target_project.with_name(f"reexported-{file_name}")).read_bytes()
        == path.read_bytes()
    )


def test_imported_molecules_are_not_recomputed_and_import_is_idempotent(dataset_path, target_project):
    output = CliRunner().invoke(app, ["import", str(dataset_path), "-o", str(target_project)]).output
    assert "3 records: 3 added" in output
    qcflow.run(["C(C)O", "O", "C"], target_project, quiet=True)
    assert fake_workflow.list_calls(target_project) == ["C neutral", "C hole", "C electron"]
    table = qcflow.results(target_project)
    expected_records = read_record_files(target_project)
    assert sorted(qcflow.import_dataset(dataset_path, target_project).id) == sorted(table.id)
    assert read_record_files(target_project) == expected_records


def test_import_keeps_stored_results_and_merges_only_parts_of_same_neutral(
    dataset_path, target_project, monkeypatch
):
    fake_workflow.set_faults(monkeypatch, {"N neutral": "scf"})
    qcflow.run(["O", "CCO", "N"], target_project, "lambda-hole", quiet=True)
    water_store, ethanol_store, ammonia_store = (
        RecordStore(target_project, LAMBDA.key, smiles) for smiles in ("O", "CCO", "N")
    )
    water_record = water_store.load_record()
    ethanol_record = ethanol_store.load_record()
    water_record.neutral.state.energy_eh -= 0.001
    ethanol_record.ions["hole"].state.energy_eh -= 0.001
    water_store.save_record(water_record)
    ethanol_store.save_record(ethanol_record)
    output = CliRunner().invoke(app, ["import", str(dataset_path), "-o", str(target_project)]).output
    assert "1 added, 1 extended, 1 unchanged" in output
    assert water_store.load_record() == water_record
    assert ethanol_store.load_record().ions["hole"] == ethanol_record.ions["hole"]
    assert has_part(ethanol_store.load_record(), "electron")
    assert has_part(ammonia_store.load_record(), "hole")


@pytest.mark.parametrize("plugin_smiles", ["O", "N", "C"])
@pytest.mark.parametrize("carriers", [("hole", "electron"), ("hole",)])
def test_import_without_plugin_requests_plugin_part_only_for_original_rows(
    target_project, row_factory, monkeypatch, carriers, plugin_smiles
):
    spec = PartSpec(
        name="volume",
        relative_cost=0.0,
        is_requested=lambda recipe: "volume" in recipe.name.split("+"),
        build_columns=lambda record, recipe: {"volume": record and record.plugin_results.get("volume")},
    )
    plugin_recipe = Recipe(name="volume", carriers=carriers)
    project = Project.open_or_create(target_project.with_name("source"))
    for smiles in ("O", "N", "C"):
        record_store = RecordStore(project.path, LAMBDA.key, smiles)
        record = fake_workflow.compute_fake_record(record_store, LAMBDA, None)
        if smiles == plugin_smiles:
            record.plugin_results["volume"] = 1.5
            record_store.save_record(record)
        project.add_rows(plugin_recipe if smiles == plugin_smiles else LAMBDA, [row_factory(smiles, smiles)])
    table_without_plugin = qcflow.import_dataset(
        qcflow.export(project.path, target_project.with_name("dataset.jsonl")), target_project
    )
    monkeypatch.setitem(registry._specs, spec.name, spec)
    expected = qcflow.results(project.path).set_index("id")
    actual = qcflow.results(target_project).set_index("id")
    assert list(actual.status) == ["done"] * 3
    assert actual.volume[plugin_smiles] == 1.5
    assert actual.recipe.to_dict() == expected.recipe.to_dict()
    assert list(table_without_plugin.recipe) == list(actual.recipe)
    if carriers == LAMBDA.carriers:  # the row order is kept if one recipe has a subset of the other's parts
        assert list(actual.index) == ["O", "N", "C"]


def test_imported_method_gets_new_table_and_resolves_by_name(target_project):
    custom_recipe = Recipe(name="my-method", method=Method(functional="b3lyp", basis="6-31g*"))
    qcflow.run("O", target_project.with_name("source"), custom_recipe, quiet=True)
    qcflow.run("O", target_project, quiet=True)
    expected_results = (target_project / "results.csv").read_bytes()
    qcflow.import_dataset(
        qcflow.export(target_project.with_name("source"), target_project.with_name("d.jsonl")), target_project
    )
    assert (
        CliRunner().invoke(app, ["run", "N", "-o", str(target_project), "--recipe", "my-method"]).exit_code
        == 0
    )
    assert (
        list(qcflow.run("C", target_project, "my-method", quiet=True).level_of_theory)
        == ["b3lypg/6-31g*"] * 3
    )
    assert (target_project / "results.csv").read_bytes() == expected_results


def test_import_reorders_atoms_of_record_with_other_canonical_smiles(dataset_path, target_project):
    def change_atom_order(lines):
        lines[3]["record"] |= {"smiles": "OCC", "computed_smiles": "OCC", "symbols": list("OCCHHHHHH")}

    path = write_edited_dataset(dataset_path, target_project.parent, change_atom_order)
    exported_positions = json.loads(path.read_text().splitlines()[3])["record"]["neutral"][
        "positions_angstrom"
    ]
    assert "trimmed" not in qcflow.import_dataset(path, target_project)["flags"][2]
    record = RecordStore(target_project, LAMBDA.key, "CCO").load_record()
    assert record.symbols[:3] == ["C", "C", "O"]
    assert record.neutral.positions_angstrom[:3] == exported_positions[2::-1]
    assert record.neutral.positions_angstrom[-1] == exported_positions[3]  # the hydroxyl hydrogen


@pytest.mark.parametrize(
    ("edit_lines", "expected_message"),
    [
        (lambda lines: lines.pop(), "4 rows, but its header declares 5"),
        (lambda lines: lines.pop(0), "not a qcflow dataset"),
        (lambda lines: lines[0].update(format_version=2), "newer qcflow"),
        (lambda lines: lines[1]["record"].update(format_version=2), "newer qcflow"),
        (lambda lines: lines[0]["recipes"][1]["method"].update(basis="sto-3g"), "mixes recipes"),
        (lambda lines: lines[3]["record"].update(recipe_key="../x"), "line 4: .* other settings"),
        (lambda lines: lines[1].update(smiles="S"), "belongs to O, not to S"),
        (lambda lines: lines[1]["record"].update(neutral=None), "no neutral"),
        (lambda lines: lines[1]["record"]["neutral"].pop("state"), "record.neutral.state"),
        (lambda lines: lines[1]["record"]["neutral"].update(dipole_debye=float("nan")), "not finite"),
        (lambda lines: lines[1]["record"]["ions"]["hole"]["positions_angstrom"].pop(), "cation's 3 atoms"),
        (lambda lines: lines[4].update(record=lines[3]["record"] | {"logp": 9}), "another record"),
    ],
)
def test_invalid_dataset_is_rejected_before_any_write(
    dataset_path, target_project, edit_lines, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        qcflow.import_dataset(
            write_edited_dataset(dataset_path, target_project.parent, edit_lines), target_project
        )
    assert not target_project.exists()


def test_non_dataset_files_are_rejected_with_specific_messages(source_project, target_project):
    gzip_path = qcflow.export(source_project, target_project.with_name("d.jsonl.gz"))
    target_project.with_name("compressed.jsonl").write_bytes(gzip_path.read_bytes())
    gzip_path.write_bytes(gzip_path.read_bytes()[:-20])
    for path, expected_message in [
        (gzip_path, "cannot be decompressed"),
        (target_project.with_name("compressed.jsonl"), "not UTF-8"),
        (source_project / "results.csv", "not a dataset"),
        (target_project.with_name("absent.jsonl"), "no such file"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            qcflow.import_dataset(path, target_project)


@HYPOTHESIS_SETTINGS
@given(st.text(), st.dictionaries(st.text(min_size=1), st.text(), max_size=3))
def test_arbitrary_text_round_trips(row_id, cells):
    row = InputRow("list.csv", 2, row_id, "O", cells, None, "O", 3, None)
    with tempfile.TemporaryDirectory() as directory:
        Project.open_or_create(Path(directory, "a")).add_rows(LAMBDA, [row])
        qcflow.import_dataset(
            qcflow.export(Path(directory, "a"), Path(directory, "d.jsonl")), Path(directory, "b")
        )
        assert Project(Path(directory, "b")).get_table().rows == [row]


@settings(HYPOTHESIS_SETTINGS, max_examples=100)
@given(st.data())
def test_mutated_dataset_imports_or_raises_input_error(dataset_path, data):
    def mutate_value(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4)):
            mutate_value(node[key])
        else:
            node[key] = data.draw(st.sampled_from([None, True, -1, 7, 1e999, "", "C", "\ud800", [], [1], {}]))

    with tempfile.TemporaryDirectory() as directory:
        project_directory = Path(directory, "project")
        try:
            table = qcflow.import_dataset(
                write_edited_dataset(dataset_path, Path(directory), mutate_value), project_directory
            )
        except InputError:
            assert not project_directory.exists()
        else:
            assert len(table) == 5


def test_interrupted_import_cancels_queued_saves_and_can_be_repeated(target_project, monkeypatch):
    molecules = [f"{'C' * length}{end_atom}" for length in range(1, 11) for end_atom in ("O", "N", "F", "S")]
    source_project = target_project.with_name("source")
    qcflow.run(molecules, source_project, quiet=True)
    exported_path = qcflow.export(source_project, target_project.with_name("dataset.jsonl"))
    save_record = RecordStore.save_record
    call_indices = itertools.count()

    def save_with_interrupt(store, record):
        time.sleep(0.5)  # a slow disk, so that most saves are still queued at the interrupt
        if next(call_indices) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        save_record(store, record)

    # A background job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(RecordStore, "save_record", save_with_interrupt)
            with pytest.raises(KeyboardInterrupt):
                qcflow.import_dataset(exported_path, target_project)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert 0 < len(read_record_files(target_project)) < len(molecules)
    assert read_record_files(target_project).items() <= read_record_files(source_project).items()
    assert Project(target_project).tables == []
    assert set(qcflow.import_dataset(exported_path, target_project).status) == {"done"}
    assert read_record_files(target_project) == read_record_files(source_project)


def test_import_skips_only_record_with_mismatched_stereochemistry(target_project, capsys):
    def specify_stereo(lines):
        lines[1]["smiles"] = "C/C=C/C"

    source_project = target_project.with_name("source")
    qcflow.run(["CC=CC", "O"], source_project, quiet=True)
    path = write_edited_dataset(
        qcflow.export(source_project, target_project.with_name("d.jsonl")),
        target_project.parent,
        specify_stereo,
    )
    assert list(qcflow.import_dataset(path, target_project).status) == ["pending", "done"]
    assert "line 2: the record is skipped" in capsys.readouterr().err
