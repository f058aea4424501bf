"""Public names, options, columns and stored field names, compared with the files in `snapshots/`.

After an intended change, run with QCFLOW_UPDATE_SNAPSHOTS=1 and review the diff.
"""

import dataclasses
import gzip
import inspect
import json
import os
import pkgutil
import shlex
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import typer.main

import qcflow
from qcflow import ml
from qcflow.cli.app import app
from qcflow.molecules.checking import check_rows
from qcflow.molecules.reading import read_rows
from qcflow.recipe import Recipe, load_recipe
from qcflow.record import Record

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
SNAPSHOTS_DIRECTORY = Path(__file__).with_name("snapshots")
MODELS_DIRECTORY = Path(__file__).with_name("models")

# Users receive instances of these classes, so their constructors are not public.
RESULT_CLASS_NAMES = {"Dataset", "Devices", "Evaluation", "Extrapolation", "Model", "PairModel"}
OTHER_CALLABLE_NAMES = [
    "qcflow.calculator:DftCalculator",
    "qcflow.calculator:Resources",
    "qcflow.cluster.local:local_executor",
    "qcflow.loop:run_loop",
    "qcflow.loop:suggest",
    "qcflow.ml:Devices.X",
    "qcflow.ml:Model.save",
    "qcflow.ml:PairModel.save",
    "qcflow.molecules.checking:check_rows",
    "qcflow.molecules.reading:read_rows",
    "qcflow.recipe:Method",
    "qcflow.recipe:Recipe",
    "qcflow.recipe:load_recipe",
]
DOCUMENTED_ATTRIBUTES = {
    "Model": {"scores", "held_out", "about", "save"},
    "PairModel": {"scores", "held_out", "about", "save"},
    "Dataset": {"smiles", "y", "families"},
    "Devices": {"X", "y"},
    # These field names are also the names of the output files.
    "Evaluation": {"grid", "diversity", "learning_curve", "augmentation_curve"},
    "Extrapolation": {
        "scores",
        "families",
        "thresholds",
        "hyperparameters",
        "predictions",
        "regrouping_curve",
    },
}
FAKE_SBATCH_SCRIPT = """#!/bin/sh
case "$*" in *--test-only*) cat >> "$(dirname "$0")/job_scripts.txt" ;; *) echo 1 ;; esac
"""

pytestmark = pytest.mark.filterwarnings("ignore:.*was trained with RDKit")


def assert_matches_snapshot(snapshot_name, actual):
    snapshot_path = SNAPSHOTS_DIRECTORY / f"{snapshot_name}.json"
    actual_text = json.dumps(actual, indent=1, sort_keys=True, default=str) + "\n"
    if os.environ.get("QCFLOW_UPDATE_SNAPSHOTS"):
        snapshot_path.write_text(actual_text)
    assert json.loads(actual_text) == json.loads(snapshot_path.read_text())


def format_parameter(parameter):
    text = f"{parameter.kind.name} {parameter.name}"
    if parameter.default is parameter.empty:
        return text
    if hasattr(parameter.default, "model_dump"):
        return f"{text}={parameter.default.model_dump()}"  # repr would contain an undocumented class name
    return f"{text}={parameter.default!r}"


def describe_cli_parameter(parameter):
    is_argument = parameter.param_type_name == "argument"
    metavar = parameter.metavar or parameter.name.upper()
    names = [metavar] if is_argument else parameter.opts + parameter.secondary_opts
    details = {
        "default": parameter.default,
        "required": parameter.required,
        "variadic": parameter.multiple or parameter.nargs == -1,
        "flag": getattr(parameter, "is_flag", False),
        "choices": metavar.split("|") if "|" in metavar else None,
        "min": getattr(parameter, "min", None),
        "max": getattr(parameter, "max", None),
    }
    detail_texts = [
        f"{key}={value!r}" for key, value in details.items() if value is not False and value is not None
    ]
    return " ".join(names + detail_texts)


def describe_cli_command(command):
    descriptions = [(item.param_type_name, describe_cli_parameter(item)) for item in command.params]
    return {
        "hidden": command.hidden,
        "arguments": [text for kind, text in descriptions if kind == "argument"],
        "options": sorted(text for kind, text in descriptions if kind == "option"),
    }


def build_anonymous_schema(model_class):
    """Return the JSON schema without the class names and docstrings, which are not stored."""
    schema = model_class.model_json_schema()
    definitions = schema.pop("$defs")

    def inline_references(node):
        if isinstance(node, list):
            return [inline_references(child) for child in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].rpartition("/")[2]] | node
        return {
            key: inline_references(value)
            for key, value in node.items()
            if not (key in ("$ref", "title", "description") and isinstance(value, str))
        }

    return inline_references(schema)


def collect_key_paths(node, prefix=""):
    if isinstance(node, list):
        return {path for child in node for path in collect_key_paths(child, f"{prefix}[]")}
    if not isinstance(node, dict):
        return set()
    key_paths = {f"{prefix}.{key}" for key in node}
    for key, child in node.items():
        key_paths |= collect_key_paths(child, f"{prefix}.{key}")
    return key_paths


def collect_table_columns(result):
    return {name: list(table) for name, table in vars(result).items() if isinstance(table, pandas.DataFrame)}


@pytest.fixture(scope="module")
def submitted_project(tmp_path_factory):
    """A project with pending rows, submitted to a fake `sbatch` that only logs the job scripts."""
    work_directory = tmp_path_factory.mktemp("submitted")
    sbatch_path = work_directory / "sbatch"
    sbatch_path.write_text(FAKE_SBATCH_SCRIPT)
    sbatch_path.chmod(0o755)
    profile_path = work_directory / "profile.toml"
    profile_path.write_text("[pools.main]\n")
    molecules_path = work_directory / "molecules.csv"
    molecules_path.write_text("id,smiles,note\nthiophene,c1ccsc1,a\nfuran,c1ccoc1,b\n")
    project_directory = work_directory / "project"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PATH", str(work_directory), prepend=os.pathsep)
        qcflow.submit(molecules_path, project_directory, "acceptor", cluster=profile_path, quiet=True)
    qcflow.remove(project_directory, "furan")
    return project_directory


def read_submission(project_directory):
    (submission_path,) = project_directory.glob("slurm/*/submission.json")
    return json.loads(submission_path.read_text())


def test_python_signatures_are_unchanged():
    names = [f"qcflow:{name}" for name in qcflow.__all__]
    names += [f"qcflow.ml:{name}" for name in ml.__all__ if name not in {*RESULT_CLASS_NAMES, "SCHEMES"}]
    signatures = {}
    for name in names + OTHER_CALLABLE_NAMES:
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
        signatures[name] = [format_parameter(parameter) for parameter in parameters.values()]
    assert_matches_snapshot("signatures", signatures | {"qcflow.ml:SCHEMES": list(ml.SCHEMES)})


@pytest.mark.parametrize("class_name", DOCUMENTED_ATTRIBUTES)
def test_documented_attributes_exist(class_name):
    result_class = getattr(ml, class_name)
    field_names = {field.name for field in dataclasses.fields(result_class)}
    assert DOCUMENTED_ATTRIBUTES[class_name] <= field_names | set(dir(result_class))


@pytest.mark.parametrize("class_name", ["InputError", "CalculationError"])
def test_documented_exceptions_exist(class_name):
    assert issubclass(pkgutil.resolve_name(f"qcflow.errors:{class_name}"), Exception)


def test_check_rows_keeps_documented_attributes(tmp_path):
    molecules_path = tmp_path / "molecules.csv"
    molecules_path.write_text("id,smiles\nthiophene,s1cccc1\n")
    (validation,) = check_rows(read_rows(molecules_path), load_recipe("lambda"))
    assert (validation.row.line, validation.row.id) == (2, "thiophene")
    assert (validation.canonical, validation.reason) == ("c1ccsc1", None)


def test_cli_commands_are_unchanged():
    group = typer.main.get_command(app)
    commands = {"qcflow": group} | group.commands
    assert_matches_snapshot(
        "cli", {name: describe_cli_command(command) for name, command in commands.items()}
    )


def test_builtin_recipe_keys_are_unchanged():
    """A changed key makes existing records unreachable."""
    keys = {}
    for recipe_path in (REPOSITORY_DIRECTORY / "recipes").glob("*.toml"):
        recipe = load_recipe(recipe_path.stem)
        keys[recipe_path.stem] = {"recipe": recipe.key, "spectrum": recipe.spectrum and recipe.spectrum.key}
    assert_matches_snapshot("recipe_keys", keys)


def test_recipe_schema_is_unchanged():
    assert_matches_snapshot("recipe_schema", build_anonymous_schema(Recipe))


def test_record_schema_is_unchanged():
    schema = build_anonymous_schema(Record)
    del schema["properties"]["protocol_revision"]["default"]  # increases without a change of format
    assert_matches_snapshot("record_schema", schema)


def test_cluster_profile_keys_and_defaults_are_unchanged(submitted_project):
    assert_matches_snapshot("cluster_profile", read_submission(submitted_project)["profile"])


def test_project_field_names_are_unchanged(submitted_project, tmp_path):
    dataset_path = qcflow.export(submitted_project, tmp_path / "dataset.jsonl.gz")
    documents = {
        "project.json": json.loads((submitted_project / "project.json").read_text()),
        "lists": [json.loads(path.read_text()) for path in submitted_project.glob("lists/*.json")],
        "submission.json": read_submission(submitted_project),
        "dataset": [json.loads(line) for line in gzip.decompress(dataset_path.read_bytes()).splitlines()],
    }
    key_paths = {name: sorted(collect_key_paths(document)) for name, document in documents.items()}
    assert_matches_snapshot("project_fields", key_paths)


def test_result_columns_are_unchanged(submitted_project):
    columns = {
        "check": list(qcflow.check("c1ccsc1")),
        "results": list(qcflow.results(submitted_project)),
        "results.csv": list(pandas.read_csv(submitted_project / "results.csv")),
        "status": list(qcflow.status(submitted_project)),
    }
    assert_matches_snapshot("result_columns", columns)


def test_ml_columns_are_unchanged():
    table = pandas.DataFrame(
        {"smiles": "C" * length + group, "family": group, "label": length + len(group)}
        for group in ("O", "N", "Cl", "C#N")
        for length in range(1, 11)
    )
    dataset = ml.load_data(table, "label", families="family")
    model = ml.train(dataset, model="knn", features="1.1", quiet=True)
    evaluation = ml.evaluate(ml.load_data(table, "label"), models=["knn"], features=["1.1"], quiet=True)
    extrapolation = ml.extrapolate(
        dataset, models="knn", features="1.1", schemes="logo", trials=0, quiet=True
    )
    candidates = pandas.read_csv(MODELS_DIRECTORY / "pair_candidates.csv")
    columns = {
        "train": collect_table_columns(model) | {"about": sorted(model.about)},
        "predict": list(ml.predict(model, ["CCO"])),
        "evaluate": collect_table_columns(evaluation),
        "extrapolate": collect_table_columns(extrapolation),
        "screen": list(ml.screen(MODELS_DIRECTORY / "format_2-pair", candidates, "D1")),
    }
    assert_matches_snapshot("ml_columns", columns)


def test_slurm_task_entry_point_is_unchanged(submitted_project):
    task_name = read_submission(submitted_project)["task"]
    assert task_name == "qcflow.workflow.molecule:compute_molecule"
    # The caller passes the record store, the recipe and the resources by position.
    assert len(inspect.signature(pkgutil.resolve_name(task_name)).parameters) == 3


def test_slurm_job_entry_points_are_unchanged(submitted_project, tmp_path):
    (submission_directory,) = submitted_project.glob("slurm/*/")
    script_lines = (submitted_project.parent / "job_scripts.txt").read_text().splitlines()
    commands = [shlex.split(line.partition(" -m ")[2]) for line in script_lines if line.startswith("exec ")]
    assert commands == [
        ["qcflow", "control", str(submission_directory)],
        ["qcflow.cluster.slurm.worker", str(submission_directory), "main"],
    ]
    # With a damaged submission, each entry point exits before it calls Slurm.
    (tmp_path / "submission.json").write_text("{}")
    for arguments in (["qcflow", "control", tmp_path], ["qcflow.cluster.slurm.worker", tmp_path, "main"]):
        process = subprocess.run(
            [sys.executable, "-m", *arguments], capture_output=True, text=True, timeout=60
        )
        assert process.returncode != 0
        assert str(tmp_path / "submission.json") in process.stderr
