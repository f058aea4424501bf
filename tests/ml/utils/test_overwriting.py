"""Commands back up files and edits that qcflow did not write before replacing them."""

from pathlib import Path

import pytest

from qcflow import ml
from qcflow.errors import InputError
from qcflow.loop import suggest

FAST_TRAIN_OPTIONS = {"model": "linear", "features": "1.1", "quiet": True}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_backups(directory="."):
    return sorted(path.read_text() for path in Path(directory, "backup").glob("*"))


@pytest.mark.parametrize("command", ["predict", "suggest"])
def test_only_edited_table_is_backed_up(model, command, capsys):
    def write_output(smiles):
        if command == "predict":
            ml.predict_to_csv(model, [smiles], "out.csv", quiet=True)
        else:
            suggest(model, [smiles], 1, "out.csv", quiet=True)

    write_output("c1ccsc1")
    write_output("c1ccoc1")
    assert [path.name for path in Path().iterdir()] == ["out.csv"]
    Path("out.csv").write_text(edited_text := Path("out.csv").read_text().replace("\n", ",note\n"))
    write_output("c1ccncc1")
    assert read_backups() == [edited_text]
    assert "backup" in capsys.readouterr().err


def test_model_json_of_another_program_is_not_replaced(table):
    Path("m").mkdir()
    Path("m/model.json").write_text(content := '{"modelTopology": {}}')
    with pytest.raises(InputError, match="contains other files"):
        ml.train(table, "hole", "m", overwrite=True, **FAST_TRAIN_OPTIONS)
    assert Path("m/model.json").read_text() == content


def test_user_files_in_output_directory_are_backed_up(table):
    ml.train(table, "hole", "m", **FAST_TRAIN_OPTIONS)
    Path("m/scores.csv").write_text("edited")
    ml.train(table, "level", "m", overwrite=True, **FAST_TRAIN_OPTIONS)
    assert read_backups("m") == ["edited"]

    Path("e").mkdir()
    files = {"evaluation.json": '{"targets": 1}', "grid.csv": "my grid", "learning_curve.png": "my plot"}
    for name, content in files.items():
        Path("e", name).write_text(content)
    ml.evaluate(table, "hole", "e", models="linear", features="1.1", quiet=True)
    assert read_backups("e") == sorted(files.values())
