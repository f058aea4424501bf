"""The active-learning commands, `suggest` and `loop`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from qcflow.cli.ml.options import (
    FEATURE_NAMES,
    ModelDirectory,
    Overwrite,
    Seed,
    open_executor,
)
from qcflow.cli.ml.output import print_dataframe
from qcflow.cli.options import (
    Device,
    IdColumn,
    OutputProject,
    Scheduler,
    SmilesColumn,
    Threads,
    Workers,
    WorkersPerGpu,
)
from qcflow.cli.output import print_line
from qcflow.utils.text import format_count

Pool = Annotated[
    list[str], Argument(metavar="POOL", help="The candidate molecules, in any format that `run` reads.")
]
Goal = Annotated[
    str,
    Option(
        metavar="learn|low",
        help="learn: reduce the model's uncertainty most per DFT cost. low: find low values of a target.",
    ),
]
WeighCost = Annotated[
    bool,
    Option("--weigh-cost/--ignore-cost", help="Maximise the gain per core-hour, or per molecule."),
]


def register_commands(app: typer.Typer) -> None:
    app.command("suggest")(suggest_molecules)
    app.command("loop")(run_learning_loop)


def suggest_molecules(
    model: ModelDirectory,
    pool: Pool,
    batch_size: Annotated[int, Option("-n", min=1, metavar="N", help="The number of molecules to select.")],
    output_path: Annotated[
        Path | None, Option("--output", "-o", metavar="NEXT.csv", help="The list to write. Default: print.")
    ] = None,
    goal: Goal = "learn",
    targets: Annotated[
        list[str] | None,
        Option("--target", metavar="COLUMN", help="Select for this target only; may be repeated."),
    ] = None,
    exclude: Annotated[
        list[Path] | None,
        Option(metavar="PROJECT", help="Skip the molecules of this project or list; may be repeated."),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(metavar="R", help="The recipe to be run. Default: the excluded project's, or lambda."),
    ] = None,
    weigh_cost: WeighCost = True,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    smiles_column: SmilesColumn = None,
    id_column: IdColumn = None,
    workers: Workers = None,
) -> None:
    """Select the molecules of a pool to compute next, as a list for `run` or `submit`."""
    from qcflow import loop
    from qcflow.ml.active_learning.batch import COST_COLUMN

    with open_executor(workers) as executor:
        batch = loop.suggest(
            model,
            pool,
            batch_size,
            output_path,
            goal=cast("Any", goal),
            targets=targets or (),
            exclude=exclude or (),
            recipe=recipe,
            weigh_cost=weigh_cost,
            seed=seed,
            smiles_column=smiles_column,
            id_column=id_column,
            overwrite=overwrite,
            executor=executor,
        )
    if output_path is None:
        print_dataframe(batch.loc[:, :"similarity"])
    count_text = format_count(len(batch), "molecule")
    if len(batch) < batch_size:
        count_text += ", which exhausts the pool"
    output_note = "" if output_path is None else f" Wrote {output_path}."
    print_line(f"Selected {count_text}: about {batch[COST_COLUMN].sum():.2g} core-hours.{output_note}")


def run_learning_loop(
    pool: Pool,
    project_directory: OutputProject,
    batch_size: Annotated[int, Option("-n", min=1, metavar="N", help="Molecules in each round.")],
    rounds: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop when the project has completed this many rounds.")
    ] = None,
    core_hours: Annotated[
        float | None, Option(metavar="H", help="Stop before the total DFT cost of all rounds exceeds H.")
    ] = None,
    goal: Goal = "learn",
    targets: Annotated[
        list[str] | None,
        Option(
            "--target", metavar="COLUMN", help="A target column; may be repeated. Default: the recipe's λ."
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(metavar="R", help="A built-in name or a TOML file. Default: the project's, or lambda."),
    ] = None,
    data_paths: Annotated[
        list[Path] | None,
        Option("--data", metavar="DATA", help="Also train on this project or table; may be repeated."),
    ] = None,
    features: Annotated[str | None, Option(metavar="SET", help=f"{FEATURE_NAMES}.")] = None,
    weigh_cost: WeighCost = True,
    seed: Seed = 0,
    workers: Workers = None,
    threads: Threads = None,
    device: Device = "auto",
    workers_per_gpu: WorkersPerGpu = None,
    scheduler: Scheduler = None,
    smiles_column: SmilesColumn = None,
    id_column: IdColumn = None,
) -> None:
    """Repeat selection, DFT and training, for a number of rounds or of core-hours.

    Every step is saved in the project, so the same command resumes after an interruption.
    """
    from qcflow.loop import run_loop
    from qcflow.loop.rounds import RoundHistory

    summary = run_loop(
        pool,
        project_directory,
        batch_size,
        rounds=rounds,
        core_hours=core_hours,
        goal=cast("Any", goal),
        targets=targets or (),
        recipe=recipe,
        data=data_paths or (),
        features=features,
        weigh_cost=weigh_cost,
        seed=seed,
        workers=workers,
        threads=threads,
        device=cast("Any", device),
        scheduler=scheduler,
        workers_per_gpu=workers_per_gpu,
        smiles_column=smiles_column,
        id_column=id_column,
        open_executor=partial(open_executor, workers),
    )
    if len(summary):
        print_dataframe(summary)
    model_directory = RoundHistory(project_directory.expanduser()).model_directory
    print_line(
        f"The model is in {model_directory}."
        if model_directory.exists()
        else "There are too few labels for a model yet."
    )
    raise typer.Exit(0 if len(summary) and summary["done"].equals(summary["molecules"]) else 1)
