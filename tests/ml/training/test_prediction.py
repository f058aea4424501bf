import itertools
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest

from qcflow import ml
from qcflow.errors import InputError
from qcflow.ml.training import prediction
from qcflow.ml.utils.parallel import map_ordered
from qcflow.molecules.reading import ParsedRow

PREDICTION_COLUMNS = [
    f"{target}_{suffix}" for target in ("hole", "level") for suffix in ("pred", "low", "high")
]


def test_row_order_is_preserved_and_invalid_rows_report_errors(model, table, tmp_path):
    input_path = tmp_path / "in.csv"
    output_path = tmp_path / "out.csv"
    input_path.write_text(
        f"id,smiles,error\n007,{table['smiles'][0]},=1+1\nb,C1CC,x\nc,[Na+].[Cl-],\nd,,\ne,CCO,\n"
    )
    assert ml.predict_to_csv(model.model_directory, input_path, output_path) == (5, 3)
    rows = pandas.read_csv(output_path, dtype={"id": str})
    assert list(rows.columns) == [
        "id",
        "smiles",
        *PREDICTION_COLUMNS,
        "out_of_domain",
        "similarity",
        "nearest_smiles",
        "error",
        "input_error",
    ]
    assert list(rows["id"]) == ["007", "b", "c", "d", "e"]
    assert rows.loc[1:3, PREDICTION_COLUMNS].isna().all(axis=None)
    for error, reason in zip(rows["error"][1:4], ["not a valid SMILES", "salt", "blank"], strict=True):
        assert reason in error
    first_row = rows.iloc[0]
    assert first_row["hole_low"] < first_row["hole_pred"] < first_row["hole_high"]
    assert (first_row["similarity"], first_row["nearest_smiles"]) == (1, table["smiles"][0])
    assert first_row["input_error"] == "'=1+1"
    assert rows["similarity"][4] < 0.3


def test_small_target_values_are_not_rounded_to_zero(table, tmp_path):
    scaled_table = table.assign(level=table["level"] * 1e-8)
    model = ml.train(scaled_table, "level", tmp_path / "m", model="linear", features="1.1", quiet=True)
    ml.predict_to_csv(model, "CCO", tmp_path / "out.csv")
    for file_name, frame, column in (
        ("out.csv", ml.predict(model, "CCO"), "level_pred"),
        ("m/scores.csv", model.scores, "mae"),
    ):
        assert list(pandas.read_csv(tmp_path / file_name)[column]) == pytest.approx(
            list(frame[column]), 1e-4, 0
        )


def test_all_invalid_input_gives_same_columns(model):
    predictions = ml.predict(model, ["C1CC", "[H][H]"])
    assert list(predictions.columns) == list(ml.predict(model, "CCO").columns)
    assert (predictions["error"] != "").all()


def test_predictions_are_independent_of_batch_size_and_executor(model, table, monkeypatch):
    smiles = [*table["smiles"][:9], "invalid", *table["smiles"][9:20]]
    expected = ml.predict(model, smiles)
    monkeypatch.setattr(prediction, "_PREDICTION_BATCH_SIZE", 4)
    with ThreadPoolExecutor(2) as executor:
        pandas.testing.assert_frame_equal(ml.predict(model, smiles, executor=executor), expected, atol=1e-5)


def test_infinite_input_is_consumed_lazily(model, monkeypatch):
    monkeypatch.setattr(prediction, "_PREDICTION_BATCH_SIZE", 4)
    line_numbers = itertools.count()
    batches = prediction.iter_prediction_batches(
        model, (ParsedRow(line, "", "CCO", {}) for line in line_numbers)
    )
    assert [len(batch) for batch in itertools.islice(batches, 3)] == [4, 4, 4]
    assert next(line_numbers) == 12

    tasks = itertools.count()
    with ThreadPoolExecutor(2) as executor:
        results = map_ordered(str, tasks, executor, max_pending_tasks=5)
        assert list(itertools.islice(results, 3)) == ["0", "1", "2"]
    assert next(tasks) <= 8


def test_only_earlier_predictions_are_replaced_without_overwrite(model, tmp_path):
    user_path = tmp_path / "molecules.csv"
    user_path.write_text("smiles\nCCO\n")
    with pytest.raises(InputError, match="is an input"):
        ml.predict_to_csv(model, user_path, user_path, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        ml.predict_to_csv(model, "CCN", user_path)
    assert user_path.read_text() == "smiles\nCCO\n"
    ml.predict_to_csv(model, "CCN", user_path, overwrite=True)
    ml.predict_to_csv(model, ["CCC", "CC"], user_path)
    assert list(pandas.read_csv(user_path)["smiles"]) == ["CCC", "CC"]


@pytest.mark.parametrize(
    "equivalent_smiles",
    [
        ["c1ccc2nsnc2c1", "C1=CC2=C(C=C1)N=S=N2"],
        ["[Li]Oc1cccc2cccnc12", "c1cc2O[Li]<-n3cccc(c1)c23"],
        ["F[B-]1(F)n2cccc2C=C2C=CC=[N+]12", "FB1(F)n2cccc2C=C2C=CC=N2->1"],
    ],
)
def test_equivalent_smiles_give_same_prediction(model, equivalent_smiles):
    first, second = ml.predict(model, equivalent_smiles).drop(columns="smiles").to_dict("records")
    assert first["error"] == "" and first == pytest.approx(second)
