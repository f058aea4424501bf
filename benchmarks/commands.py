"""Times of the commands that run no DFT, and of their Python API: `python benchmarks/commands.py 100 10000`.

A command is timed as a whole process. An API call is timed in this process, after the imports.
The projects contain synthetic records.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import ProcessTimer, describe_machine
from scale import generate_chain_smiles, save_synthetic_record

import qcflow
from qcflow.molecules.bonds import parse_smiles_with_hydrogens
from qcflow.recipe import load_recipe
from qcflow.store.project import Project
from qcflow.store.records import RecordStore

EXPORT_SUFFIXES = ("csv", "parquet", "extxyz", "sdf", "db", "jsonl.gz")


def create_completed_project(list_path: Path, project_directory: Path) -> None:
    recipe = load_recipe("lambda")
    Project.open_or_create(project_directory, [list_path])
    for smiles in qcflow.check(list_path).canonical_smiles:
        symbols = [atom.GetSymbol() for atom in parse_smiles_with_hydrogens(smiles).GetAtoms()]
        save_synthetic_record(RecordStore(project_directory, recipe.key, smiles), recipe, symbols)
    qcflow.run(list_path, project_directory, quiet=True)


def time_commands(work_directory: Path, molecule_count: int, only_check: bool) -> None:
    def time_command_and_call(name: str, arguments: list[object], api_call: Callable[[], object]) -> None:
        seconds, _ = ProcessTimer(work_directory).time_command(sys.executable, "-m", "qcflow", *arguments)
        start_time = time.perf_counter()
        api_call()
        print(
            f"{molecule_count:>7}  {name:<17}{seconds:7.2f} s{time.perf_counter() - start_time:8.2f} s",
            flush=True,
        )

    list_path = work_directory / "list.smi"
    project_directory = work_directory / "project"
    list_path.write_text("\n".join(generate_chain_smiles(molecule_count)))
    time_command_and_call("check", ["check", list_path], partial(qcflow.check, list_path))
    if only_check:
        return
    create_completed_project(list_path, project_directory)
    time_command_and_call(
        "run, all done",
        ["run", list_path, "-o", project_directory],
        lambda: qcflow.run(list_path, project_directory, quiet=True),
    )
    time_command_and_call("status", ["status", project_directory], partial(qcflow.status, project_directory))
    for suffix in EXPORT_SUFFIXES:
        api_call = partial(qcflow.export, project_directory, work_directory / f"api.{suffix}")
        time_command_and_call(f"export {suffix}", ["export", project_directory, f"out.{suffix}"], api_call)
    api_call = partial(qcflow.import_dataset, work_directory / "out.jsonl.gz", work_directory / "api-import")
    time_command_and_call("import", ["import", "out.jsonl.gz", "-o", "cli-import"], api_call)
    time_command_and_call(
        "report",
        ["report", project_directory],
        partial(qcflow.write_report, project_directory, work_directory / "api.html"),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[100, 10_000])
    parser.add_argument("--only-check", action="store_true")
    options = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch_directory:
        help_seconds = [
            ProcessTimer(Path(scratch_directory)).time_command(sys.executable, "-m", "qcflow", "--help")[0]
            for _ in range(5)
        ]
    print(f"--help: {max(help_seconds):.2f} s maximum\n{'rows':>7}  {'':<17}{'command':>9}{'call':>10}")
    for molecule_count in options.counts:
        with tempfile.TemporaryDirectory() as scratch_directory:
            time_commands(Path(scratch_directory), molecule_count, options.only_check)
