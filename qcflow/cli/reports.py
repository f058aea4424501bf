"""The command that writes an HTML report on a project or a model."""

from pathlib import Path
from typing import Annotated

import typer

from qcflow import api
from qcflow.cli import options, output


def register_commands(app: typer.Typer) -> None:
    app.command("report")(write_report)


def write_report(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="PROJECT|MODEL", help="A directory created by `qcflow run` or `qcflow train`."
        ),
    ],
    output_path: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ] = Path("report.html"),
    recipe: options.TableRecipe = None,
    family: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The column that groups the molecules. Default: family, if any."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DATA",
            help="For a model: the project or table with that column. Default: group by scaffold.",
        ),
    ] = None,
    overwrite: options.OverwriteOutput = False,
) -> None:
    """Write one HTML file about a project or a model. It opens in any browser, with no network."""
    report_path = api.write_report(source, output_path, recipe, family=family, data=data, overwrite=overwrite)
    output.print_line(f"Wrote {report_path}")
