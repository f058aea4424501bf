import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from typer.testing import CliRunner

from qcflow import ml
from qcflow.cli.app import app
from qcflow.cli.ml import options
from qcflow.ml.models.config import MODEL_NAMES
from qcflow.ml.utils import extras


@pytest.fixture(autouse=True)
def work_directory(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library.head(100).to_csv("data.csv", index=False)
    return tmp_path


def invoke_cli(command_line, expected_exit_code=0):
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


def test_train_predict_and_explain_commands_succeed():
    with Path("data.csv").open("a") as file:
        file.write("C1CC,1,1,x\n")
    output = invoke_cli("train data.csv --target hole -o m --workers 1")
    assert "100 rows of 100 molecules; dropped 1" in output
    assert "linear baseline" in output and "mean baseline" in output
    assert "101 rows to out.csv; 1 without a prediction" in invoke_cli("predict m data.csv -o out.csv")
    assert "hole_high" in invoke_cli("predict m c1ccsc1")
    assert "base value" in invoke_cli("explain m -o explanation --molecule c1ccsc1 --samples 5 --top 3")


def test_train_options_configure_model():
    invoke_cli(
        "train data.csv --target hole -o m --model knn --features 1.1 --param n_neighbors=3 --no-refit"
    )
    model = ml.load_model("m")
    assert model.calibrated_model.model_config.hyperparameters == {"n_neighbors": 3}
    assert len(model.calibrated_model.smiles) == 80


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluate_writes_learning_curve(workers):
    invoke_cli(
        f"evaluate data.csv --target hole --model knn --features 1.1 --group core --curve --workers {workers}"
    )
    assert pandas.read_csv("evaluation/learning_curve.csv")["mae"].notna().sum() > 1
    assert Path("evaluation/learning_curve.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train data.csv --target gap -o m", "no column 'gap'"),
        ("train data.csv --target core -o m", "not a number"),
        ("train none.csv --target hole -o m", "no such file"),
        ("train data.csv --target hole -o m --model knn --param k", "NAME=NUMBER"),
        ("train data.csv --target hole -o m --test-fraction 20", "between 0 and 1"),
        ("train data.csv --target hole -o data.csv", "is a file"),
        ("evaluate data.csv --target hole --split time", "unknown split"),
        ("evaluate data.csv --target hole --size 20", "needs --curve"),
        ("predict . data.csv -o out.csv", "is not a model"),
    ],
)
def test_invalid_arguments_are_reported_without_output_files(command_line, message):
    assert message in invoke_cli(command_line + " --workers 1", 2)
    assert [path.name for path in Path().iterdir()] == ["data.csv"]


def test_help_lists_every_model():
    assert tuple(options.MODEL_NAMES.split(", ")) == MODEL_NAMES


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(extras._MODULES_BY_EXTRA, "gnn", ("not_installed",))
    assert "pip install '.[gnn]'" in invoke_cli("train data.csv --target hole -o m --model gcn", 2)
    script = (
        "import sys; sys.modules['lightgbm'] = None; import qcflow.cli.ml.commands; "
        "print('numpy' in sys.modules); "
    )
    process = subprocess.run(
        [sys.executable, "-c", script + "import qcflow.ml"], capture_output=True, text=True
    )
    assert process.stdout == "False\n"
    assert "pip install '.[ml]'" in process.stderr
