"""Batched prediction for molecule lists of any length."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.features.compute import compute_features, try_canonicalize_smiles
from qcflow.ml.training.calibration import IntervalPredictions
from qcflow.ml.training.domain import OUT_OF_DOMAIN, format_violations
from qcflow.ml.training.model import Model, load_model
from qcflow.ml.utils.outputs import check_table_output, encode_csv_rows, join_input_columns
from qcflow.ml.utils.overwriting import replace_output
from qcflow.ml.utils.parallel import map_ordered
from qcflow.molecules.reading import MoleculeSource, ParsedRow, read_rows
from qcflow.utils.csv_io import encode_csv
from qcflow.utils.progress import ProgressDisplay
from qcflow.utils.text import format_count

_PREDICTION_BATCH_SIZE = 256
_PREDICTION_SUFFIXES = ("pred", "low", "high")
_TRAILING_COLUMNS = ("similarity", "nearest_smiles", "error")


def predict(
    model: Model | str | Path,
    molecules: MoleculeSource,
    *,
    smiles_column: str | None = None,
    id_column: str | None = None,
    executor: Executor | None = None,
    quiet: bool = True,
) -> pandas.DataFrame:
    """Predict each target, with a 90% interval, for a list of molecules.

    Parameters
    ----------
    model
        A `Model` or its directory.
    molecules
        SMILES, a file or a DataFrame, as `read_rows` accepts them.
    smiles_column, id_column
        Names of the input columns; None detects them.
    executor
        Executor for the features or for whole batches; None computes in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    pandas.DataFrame
        One row for each input row, in order: `id`, `smiles`, `TARGET_pred`, `TARGET_low` and `TARGET_high` in
        the unit of each target, `out_of_domain`, `similarity`, `nearest_smiles`, `error`, and the other input
        columns. A row with an `error` has NaN predictions.

    Raises
    ------
    InputError
        If the model cannot be loaded, or the list is unreadable or empty.
    """
    rows = read_rows(molecules, smiles_column=smiles_column, id_column=id_column)
    return pandas.concat(iter_prediction_batches(load_model(model), rows, executor, quiet), ignore_index=True)


def predict_to_csv(
    model: Model | str | Path,
    molecules: MoleculeSource,
    output: str | Path,
    *,
    smiles_column: str | None = None,
    id_column: str | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    quiet: bool = False,
) -> tuple[int, int]:
    """Stream the table of `predict` to a CSV file, in constant memory.

    Parameters
    ----------
    model
        A `Model` or its directory.
    molecules
        SMILES, a file or a DataFrame, as `read_rows` accepts them.
    output
        Path of the CSV file, which appears only when it is complete.
    smiles_column, id_column
        Names of the input columns; None detects them.
    overwrite
        Whether to replace a file that does not hold earlier predictions.
    executor
        Executor for the features or for whole batches; None computes in this process.
    quiet
        Whether to suppress progress output.

    Returns
    -------
    row_count : int
        Number of rows written.
    error_count : int
        Number of those rows with an `error`.

    Raises
    ------
    InputError
        As for `predict`; also if `output` is the input file, or may not be replaced.
    """
    sources = [molecules] if isinstance(molecules, str | Path | pandas.DataFrame) else molecules
    input_paths = [source for source in sources if len(sources) == 1 and isinstance(source, str | Path)]
    check_table_output(Path(output), input_paths, _TRAILING_COLUMNS, "predictions", overwrite)
    rows = read_rows(molecules, smiles_column=smiles_column, id_column=id_column)
    batches = iter_prediction_batches(load_model(model), rows, executor, quiet)
    first_batch = next(batches)
    row_count = 0
    error_count = 0
    out_of_domain_count = 0
    with (
        replace_output(Path(output), keep_backup=not overwrite) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        file.write(encode_csv([list(first_batch.columns)]))
        for batch in chain([first_batch], batches):
            if extra_columns := list(batch.columns.difference(first_batch.columns)):
                warnings.warn(
                    f"{', '.join(extra_columns)} is not in the header, and is omitted from the output",
                    stacklevel=2,
                )
            file.write(encode_csv_rows(batch.reindex(columns=first_batch.columns)))
            row_count += len(batch)
            error_count += int((batch["error"] != "").sum())
            out_of_domain_count += int((batch[OUT_OF_DOMAIN] != "").sum())
    report_out_of_domain(out_of_domain_count, quiet)
    return row_count, error_count


def report_out_of_domain(row_count: int, quiet: bool) -> None:
    if row_count:
        ProgressDisplay(quiet).print_message(
            f"Outside the training data: {format_count(row_count, 'row')} (see `{OUT_OF_DOMAIN}`)."
        )


def iter_prediction_batches(
    model: Model, rows: Iterator[ParsedRow], executor: Executor | None = None, quiet: bool = True
) -> Iterator[pandas.DataFrame]:
    row_batches = iter(lambda: list(islice(rows, _PREDICTION_BATCH_SIZE)), [])
    first_batches = list(islice(row_batches, 2))
    if not first_batches:
        raise InputError("the list has no molecules")
    row_batches = chain(first_batches, row_batches)
    if "xtb" in model.blocks or model.model_directory is None or executor is None or len(first_batches) == 1:
        prediction_batches: Iterator[pandas.DataFrame] = (
            _predict_rows(model, batch, executor, quiet) for batch in row_batches
        )
    else:
        # Without xTB the features are fast, so each worker loads the model and predicts whole batches.
        prediction_batches = map_ordered(
            partial(_predict_on_worker, model.model_directory, model.arrays_sha256), row_batches, executor
        )
    with ProgressDisplay(quiet or "xtb" in model.blocks).track_count("Predicting", None) as advance_progress:
        for predictions in prediction_batches:
            advance_progress(len(predictions))
            yield predictions


def build_prediction_columns(
    targets: Sequence[str], predictions: IntervalPredictions
) -> dict[str, np.ndarray | list[str]]:
    columns: dict[str, np.ndarray | list[str]] = {
        f"{target}_{suffix}": values[:, target_index]
        for target_index, target in enumerate(targets)
        for suffix, values in zip(
            _PREDICTION_SUFFIXES, (predictions.value, predictions.low, predictions.high), strict=True
        )
    }
    columns[OUT_OF_DOMAIN] = [
        format_violations(dict(zip(targets, violations, strict=True)))
        for violations in predictions.violations
    ]
    return columns | {"similarity": predictions.similarity, "nearest_smiles": predictions.nearest_smiles}


def _predict_on_worker(model_directory: Path, arrays_sha256: str, rows: list[ParsedRow]) -> pandas.DataFrame:
    return _predict_rows(_load_cached_model(model_directory, arrays_sha256), rows, None, quiet=True)


@lru_cache(maxsize=1)
def _load_cached_model(model_directory: Path, arrays_sha256: str) -> Model:
    if (model := load_model(model_directory)).arrays_sha256 != arrays_sha256:
        raise InputError(f"{model_directory} now holds another model; load it again")
    return model


def _predict_rows(
    model: Model, rows: list[ParsedRow], executor: Executor | None, quiet: bool
) -> pandas.DataFrame:
    canonicalization_results = [
        ("", row.problem) if row.problem else try_canonicalize_smiles(row.smiles) for row in rows
    ]
    canonical_smiles, errors = np.array(canonicalization_results, object).T
    valid_indices = np.flatnonzero(errors == "")
    # Only xTB features take longer to compute than to read from the disk cache.
    needs_xtb = "xtb" in model.blocks
    features = compute_features(
        list(canonical_smiles[valid_indices]),
        model.blocks,
        executor=executor,
        use_cache=needs_xtb,
        quiet=quiet or not needs_xtb,
    )
    errors[valid_indices] = features.errors

    frame = pandas.DataFrame(
        {"id": [row.id for row in rows], "smiles": [row.smiles for row in rows], "error": errors}
    )
    if len(featurized_indices := np.flatnonzero(errors == "")):
        predictions = model.calibrated_model.predict_intervals(features[features.errors == ""])
        frame = frame.join(
            pandas.DataFrame(build_prediction_columns(model.targets, predictions), index=featurized_indices)
        )
    output_columns = [
        "id",
        "smiles",
        *(f"{target}_{suffix}" for target in model.targets for suffix in _PREDICTION_SUFFIXES),
        OUT_OF_DOMAIN,
        *_TRAILING_COLUMNS,
    ]
    text_defaults = {OUT_OF_DOMAIN: "", "nearest_smiles": ""}
    frame = (
        frame.reindex(columns=output_columns)
        .astype(dict.fromkeys(text_defaults, object))
        .fillna(text_defaults)
    )
    return join_input_columns(frame, rows)
