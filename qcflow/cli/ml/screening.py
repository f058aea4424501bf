"""The `screen` command, which ranks candidate acceptors."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qcflow.cli.ml.options import (
    Overwrite,
    RecipeFilter,
)
from qcflow.cli.ml.output import MAX_PRINTED_ROWS, print_dataframe
from qcflow.cli.options import IdColumn, SmilesColumn
from qcflow.cli.output import print_line


def register_commands(app: typer.Typer) -> None:
    app.command("screen")(screen_candidates)


def screen_candidates(
    model: Annotated[
        Path,
        Argument(metavar="MODEL", help="A directory written by `qcflow train DEVICES --model pair-ridge`."),
    ],
    candidates: Annotated[
        Path, Argument(metavar="CANDIDATES", help="A project computed with `--recipe acceptor`, or a table.")
    ],
    donor: Annotated[
        str,
        Option(
            metavar="ID|SMILES|line:N", help="A donor of the device table, or a molecule that was computed."
        ),
    ],
    output_path: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.csv", help="The file for all rows. The top rows are printed."),
    ] = None,
    donors: Annotated[
        Path | None, Option(metavar="PROJECT", help="Take the donor from this project or table.")
    ] = None,
    max_lumo: Annotated[
        float, Option(metavar="EV", help="The maximum LUMO energy to keep; inf keeps all.")
    ] = -2.85,
    min_sum_f: Annotated[
        float, Option(metavar="F", help="The minimum sum of oscillator strengths to keep; 0 keeps all.")
    ] = 0.8,
    known_families: Annotated[
        list[str] | None,
        Option(metavar="NAME=SMARTS", help="Families to exclude. Default: the model's, or else acceptors."),
    ] = None,
    keep_known: Annotated[
        bool, Option("--keep-known", help="Also rank known families, and the device table's acceptors.")
    ] = False,
    reference: Annotated[
        Path | None,
        Option(metavar="PROJECT", help="Molecules of the device table, computed as the candidates were."),
    ] = None,
    uncalibrated: Annotated[
        bool,
        Option("--uncalibrated", help="Accept descriptors that cannot be calibrated, and mark every row."),
    ] = False,
    overwrite: Overwrite = False,
    recipe: RecipeFilter = None,
    smiles_column: SmilesColumn = None,
    id_column: IdColumn = None,
) -> None:
    """Filter candidate acceptors, pair them with a donor, and rank them by predicted efficiency."""
    from qcflow import ml

    table = ml.screen(
        model,
        candidates,
        donor,
        output_path,
        donors=donors,
        reference=reference,
        max_lumo=max_lumo,
        min_sum_f=min_sum_f,
        known_families=known_families,
        keep_known=keep_known,
        uncalibrated=uncalibrated,
        recipe=recipe,
        smiles_column=smiles_column,
        id_column=id_column,
        overwrite=overwrite,
    )
    ranked_rows = table[table["left_out"] == ""]
    if len(ranked_rows):
        leading_columns = [name for name in table.loc[:, :"above_median"] if name != "smiles"]
        print_dataframe(
            ranked_rows[[*leading_columns, "calibration", "smiles", "out_of_domain"]].head(MAX_PRINTED_ROWS)
        )
    if out_of_domain_count := int((ranked_rows["out_of_domain"] != "").sum()):
        print_line(
            f"Ranked rows outside the applicability domain (`out_of_domain`): {out_of_domain_count:,}."
        )
    exclusion_counts = table["left_out"][table["left_out"] != ""].value_counts()
    exclusion_summary = "; ".join(f"{count:,} {reason}" for reason, count in exclusion_counts.items())
    print_line(
        f"Ranked {len(ranked_rows):,} of {len(table):,}."
        + (f" Left out: {exclusion_summary}." if exclusion_summary else "")
    )
    if output_path:
        print_line(f"Wrote every row to {output_path}.")
