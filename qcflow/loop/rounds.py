"""The `loop/` directory of a project. Each batch is written before its DFT; all other state is derived."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pandas

from qcflow.errors import InputError
from qcflow.ml.active_learning.batch import COST_COLUMN
from qcflow.ml.features.compute import try_canonicalize_smiles
from qcflow.ml.utils.outputs import check_output_directory, write_table, write_text
from qcflow.molecules.reading import read_rows
from qcflow.properties.columns import build_result_columns, is_unreliable
from qcflow.properties.reorganisation import COLUMN_PREFIXES
from qcflow.recipe import Recipe
from qcflow.runners.molecule_input import unescape_row
from qcflow.store.project import Project
from qcflow.store.results import ProjectResults

_RECIPE_FILE_NAME = "recipe.json"


@dataclass(frozen=True)
class RoundHistory:
    """The batch files, recipe, model and summary of a project's active-learning rounds."""

    project_directory: Path

    @property
    def loop_directory(self) -> Path:
        return self.project_directory / "loop"

    @property
    def model_directory(self) -> Path:
        return self.loop_directory / "model"

    @property
    def batch_files(self) -> list[Path]:
        """The batch file of each round that has started, in order."""
        return list(takewhile(Path.exists, map(self._get_batch_file, count(1))))

    def resolve_recipe(self, requested_recipe: Recipe | None) -> Recipe | None:
        """Return `requested_recipe`, which must match that of earlier rounds, or else the saved recipe."""
        if not self.batch_files:
            return requested_recipe
        recipe_file = self.loop_directory / _RECIPE_FILE_NAME
        try:
            saved_recipe = Recipe.model_validate_json(recipe_file.read_bytes())
        except (ValueError, FileNotFoundError):
            if requested_recipe is None:
                raise InputError(f"{recipe_file} is missing or corrupt; pass --recipe again") from None
            return requested_recipe
        if requested_recipe and (
            requested_recipe.key != saved_recipe.key or requested_recipe.spectrum != saved_recipe.spectrum
        ):
            raise InputError(
                f"the loop in {self.project_directory} began with the recipe '{saved_recipe.name}', "
                f"whose settings differ from those of '{requested_recipe.name}'; "
                "omit --recipe, or use another project"
            )
        return requested_recipe or saved_recipe

    def save_recipe(self, recipe: Recipe) -> None:
        check_output_directory(self.loop_directory, _RECIPE_FILE_NAME)
        write_text(recipe.model_dump_json(indent=1), self.loop_directory / _RECIPE_FILE_NAME)

    def add_batch(self, batch: pandas.DataFrame) -> None:
        write_table(batch, self._get_batch_file(len(self.batch_files) + 1))

    def load_results(self, recipe: Recipe) -> ProjectResults | None:
        """Return the results of `recipe`, or None if the project has no table for it."""
        project = Project(self.project_directory)
        return (
            ProjectResults(project, recipe)
            if any(table.accepts_recipe(recipe) for table in project.tables)
            else None
        )

    def write_summary(self, results: ProjectResults | None, targets: Sequence[str]) -> pandas.DataFrame:
        rows = (
            [_summarise_round(batch_file, results, targets) for batch_file in self.batch_files]
            if results
            else []
        )
        columns = ["molecules", "done", COST_COLUMN, "core_hours"]
        columns += [f"{target}_{name}" for target in targets for name in ("lowest", "mae")]
        summary = pandas.DataFrame(rows, columns=columns)
        summary.insert(0, "round", summary.index + 1)
        write_table(summary, self.loop_directory / "rounds.csv")
        return summary

    def _get_batch_file(self, round_number: int) -> Path:
        return self.loop_directory / f"round-{round_number:03}.csv"


def is_round_file(path: Path) -> bool:
    path = path.resolve()
    return path in RoundHistory(path.parent.parent).batch_files


def limit_to_budget(
    batch: pandas.DataFrame, summary: pandas.DataFrame, core_hours: float
) -> pandas.DataFrame:
    """Return the rows of `batch` that fit in the remainder of `core_hours`.

    The estimates are scaled by the ratio of measured to estimated cost in the earlier rounds.
    """
    spent_hours = summary["core_hours"].sum()
    estimated_hours = summary[COST_COLUMN].sum()
    cost_scale = spent_hours / estimated_hours if spent_hours and estimated_hours else 1
    remaining_hours = core_hours - spent_hours
    row_indices = []
    for row_index, cost in enumerate(batch[COST_COLUMN] * cost_scale):
        if cost <= remaining_hours:
            row_indices.append(row_index)
            remaining_hours -= cost
    return batch.iloc[row_indices]


def resolve_targets(requested_targets: Sequence[str], recipe: Recipe) -> list[str]:
    """Return `requested_targets`, which `recipe` must compute, or by default the recipe's λ columns."""
    excluded_prefixes = tuple(
        prefix
        for carrier, prefixes in COLUMN_PREFIXES.items()
        if carrier not in recipe.carriers
        for prefix in prefixes
    )
    numeric_columns = [
        name for name, empty_value in build_result_columns(None, recipe).items() if empty_value is None
    ]
    computed_columns = [name for name in numeric_columns if not name.startswith(excluded_prefixes)]
    if unknown_targets := [name for name in requested_targets if name not in computed_columns]:
        raise InputError(
            f"the recipe '{recipe.name}' does not compute '{unknown_targets[0]}'; "
            f"choose from {', '.join(computed_columns)}"
        )
    return list(requested_targets) or [
        f"{COLUMN_PREFIXES[carrier].reorganisation}_ev" for carrier in recipe.carriers
    ]


def read_batch(batch_file: Path) -> pandas.DataFrame:
    """Read a batch file, with every cell as a string."""
    rows = map(unescape_row, read_rows(batch_file, smiles_column="smiles", id_column="id"))
    return pandas.DataFrame({"id": row.id, "smiles": row.smiles} | row.extra for row in rows).fillna("")


def _summarise_round(batch_file: Path, results: ProjectResults, targets: Sequence[str]) -> list[float]:
    """Return one row of the summary, in the column order of `RoundHistory.write_summary`."""
    batch = read_batch(batch_file)
    molecules = [try_canonicalize_smiles(smiles)[0] for smiles in batch["smiles"]]
    if COST_COLUMN not in batch or not all(
        molecule in results.table.requested_recipes for molecule in molecules
    ):
        raise InputError(
            f"{batch_file} differs from the batch that the loop selected and computed; restore it"
        )
    result_rows = [results.get_summary(molecule).cells for molecule in molecules]
    estimated_hours = pandas.to_numeric(batch[COST_COLUMN], errors="coerce")
    measured_hours = [_get_core_hours(results, molecule) for molecule in molecules]
    spent_hours = sum(
        hours or estimate for hours, estimate in zip(measured_hours, estimated_hours, strict=True)
    )
    summary_row = [
        len(batch),
        sum(row["status"] == "done" for row in result_rows),
        estimated_hours.sum(),
        spent_hours,
    ]
    for target in targets:
        labels = [None if is_unreliable(str(row["flags"]), target) else row[target] for row in result_rows]
        y_true = pandas.Series(labels, dtype=float)
        y_pred = pandas.to_numeric(batch.get(f"{target}_pred", np.nan), errors="coerce")
        summary_row += [y_true.min(), (y_true - y_pred).abs().mean()]
    return summary_row


def _get_core_hours(results: ProjectResults, molecule: str) -> float:
    """Return the recorded core-hours of `molecule`; 0 if there are none, as after a crash."""
    record = results.get_record_store(molecule).load_record()
    return sum(entry.seconds * entry.threads for entry in record.provenance) / 3600 if record else 0.0
