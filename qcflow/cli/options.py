"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Molecules = Annotated[
    list[str],
    Argument(
        metavar="MOLECULES", help="A .csv, .tsv, .smi, .txt, .xlsx or .sdf file, or one or more SMILES."
    ),
]
ProjectDirectory = Annotated[Path, Argument(metavar="PROJECT", help="A directory created by `qcflow run`.")]
RunRecipe = Annotated[str, Option("--recipe", metavar="R", help="A built-in recipe's name, or a TOML file.")]
TableRecipe = Annotated[
    str | None, Option("--recipe", metavar="R", help="Use this recipe's table instead of the first.")
]
SmilesColumn = Annotated[
    str | None, Option("--smiles-column", metavar="COLUMN", help="Name or number of the column of SMILES.")
]
IdColumn = Annotated[
    str | None, Option("--id-column", metavar="COLUMN", help="Name or number of the column of ids.")
]
Workers = Annotated[
    int | None,
    Option(
        "--workers",
        min=1,
        metavar="N",
        help="Molecules to compute at once. Default: as cores and memory allow.",
    ),
]
Threads = Annotated[
    int | None,
    Option("--threads", min=1, metavar="N", help="Threads for each worker. Default: cores / workers."),
]
WorkersPerGpu = Annotated[
    int | None,
    Option(
        "--workers-per-gpu",
        min=1,
        metavar="N",
        help="Workers that share each GPU. Default: as cores, memory and GPU memory allow.",
    ),
]
OutputProject = Annotated[
    Path, Option("--output", "-o", metavar="PROJECT", help="The project directory, new or existing.")
]
Device = Annotated[
    str,
    Option(
        "--device",
        metavar="auto|cpu|gpu",
        help="auto assigns large molecules to a GPU, if there is a usable one.",
    ),
]
Scheduler = Annotated[
    str | None,
    Option(
        "--scheduler", metavar="ADDRESS", help="Use an existing Dask cluster: its address or scheduler file."
    ),
]
OverwriteOutput = Annotated[
    bool, Option("--overwrite", help="Replace the file even if qcflow did not write it, or it was edited.")
]
