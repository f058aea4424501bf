"""The `predict` and `explain` commands, and the registration of all four model commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qcflow.cli.ml.evaluate import evaluate_models
from qcflow.cli.ml.options import (
    ModelDirectory,
    Overwrite,
    open_executor,
)
from qcflow.cli.ml.output import MAX_PRINTED_ROWS, print_dataframe
from qcflow.cli.ml.train import train_model
from qcflow.cli.options import IdColumn, Molecules, SmilesColumn, Workers
from qcflow.cli.output import print_line
from qcflow.utils.text import format_count


def register_commands(app: typer.Typer) -> None:
    app.command("train")(train_model)
    app.command("predict")(predict_molecules)
    app.command("evaluate")(evaluate_models)
    app.command("explain")(explain_model)


def predict_molecules(
    model: ModelDirectory,
    molecules: Molecules,
    output_path: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.csv", help="The file to write. Default: print.")
    ] = None,
    overwrite: Overwrite = False,
    smiles_column: SmilesColumn = None,
    id_column: IdColumn = None,
    workers: Workers = None,
) -> None:
    """Predict each row, with a 90% interval, and flag rows outside the applicability domain."""
    from qcflow import ml

    with open_executor(workers) as executor:
        if output_path is None:
            predictions = ml.predict(
                model,
                molecules,
                smiles_column=smiles_column,
                id_column=id_column,
                executor=executor,
                quiet=False,
            )
            print_dataframe(predictions.loc[:, :"error"].drop(columns="nearest_smiles"))
            return
        written_count, failed_count = ml.predict_to_csv(
            model,
            molecules,
            output_path,
            smiles_column=smiles_column,
            id_column=id_column,
            overwrite=overwrite,
            executor=executor,
        )
    failure_note = f"; {failed_count:,} without a prediction (see the column `error`)" if failed_count else ""
    print_line(f"Wrote {format_count(written_count, 'row')} to {output_path}{failure_note}.")


def explain_model(
    model: ModelDirectory,
    output_directory: Annotated[
        Path, Option("--output", "-o", metavar="DIRECTORY", help="The directory for the tables and plots.")
    ],
    molecule: Annotated[
        str | None, Option(metavar="SMILES", help="Explain this molecule's prediction instead.")
    ] = None,
    sample_count: Annotated[
        int, Option("--samples", min=1, metavar="N", help="Training molecules to average over.")
    ] = 200,
    top_count: Annotated[int, Option("--top", min=1, max=100, metavar="N", help="Features to plot.")] = 20,
    workers: Workers = None,
) -> None:
    """Rank a model's features by SHAP value, with fingerprint bits as substructures."""
    from qcflow import ml

    with open_executor(workers) as executor:
        table = ml.explain(
            model,
            output_directory,
            molecule=molecule,
            samples=sample_count,
            top=top_count,
            executor=executor,
            quiet=False,
        )
    violations = table.pop("out_of_domain") if molecule else []
    table["feature"] = (table.pop("feature") + "  " + table.pop("substructure")).str.strip()
    print_dataframe(table.groupby("target", sort=False).head(min(top_count, MAX_PRINTED_ROWS)))
    for violation in filter(None, dict.fromkeys(violations)):
        print_line(f"out_of_domain: {violation}")
    print_line(f"Wrote the table and plots to {output_directory}.")
