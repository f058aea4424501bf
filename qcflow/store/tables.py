"""A results table: the input rows for one method, and the recipe requested for each molecule."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from qcflow.properties.registry import list_parts
from qcflow.recipe import Recipe
from qcflow.store.rows import Correction, InputRow, list_display_ids, merge_rows

DEFAULT_RESULTS_FILE_NAME = "results.csv"


@dataclass(frozen=True)
class ResultTable:
    file_name: str
    recipes: tuple[Recipe, ...]  # all recipes run on this table, in the order of their last run
    combined_recipe: Recipe  # determines the columns
    rows: list[InputRow] = field(default_factory=list)
    # Keyed by canonical SMILES, so that requesting a spectrum for some molecules leaves the others done.
    requested_recipes: dict[str, Recipe] = field(default_factory=dict)

    def accepts_recipe(self, recipe: Recipe) -> bool:
        """Return whether the results of `recipe` are compatible with the columns of this table."""
        spectra = {self.combined_recipe.spectrum, recipe.spectrum} - {None}
        return recipe.key == self.combined_recipe.key and len(spectra) <= 1

    def add_rows(
        self, recipe: Recipe, rows: Sequence[InputRow], corrections: Sequence[Correction] = ()
    ) -> "ResultTable":
        """Return a copy with `rows` merged in, whose molecules also request the parts of `recipe`."""
        extend_recipe = cache(lambda earlier_recipe: _combine_recipes(earlier_recipe, recipe))
        requested_recipes = {
            row.molecule: extend_recipe(self.requested_recipes.get(row.molecule, recipe))
            for row in rows
            if row.molecule
        }
        return replace(
            self,
            recipes=(
                *(earlier_recipe for earlier_recipe in self.recipes if earlier_recipe != recipe),
                recipe,
            ),
            combined_recipe=extend_recipe(self.combined_recipe),
            rows=merge_rows(self.rows, rows, corrections),
            requested_recipes=self.requested_recipes | requested_recipes,
        )

    def remove_rows(self, row_ids: Collection[str]) -> "ResultTable":
        """Return a copy without the rows of these display ids. `requested_recipes` is unchanged."""
        removed_ids = set(row_ids)
        rows_with_ids = zip(list_display_ids(self.rows), self.rows, strict=True)
        return replace(self, rows=[row for row_id, row in rows_with_ids if row_id not in removed_ids])

    def rename_molecules(self, renamed_molecules: Mapping[str, str]) -> "ResultTable":
        """Return a copy with new canonical SMILES. A generated id is made explicit, to preserve it."""
        rows = [
            replace(row, id=row_id, molecule=renamed_molecules[row.molecule])
            if row.molecule and row.molecule in renamed_molecules
            else row
            for row_id, row in zip(list_display_ids(self.rows), self.rows, strict=True)
        ]
        requested_recipes: dict[str, Recipe] = {}
        for old_smiles, recipe in self.requested_recipes.items():
            new_smiles = renamed_molecules.get(old_smiles, old_smiles)
            requested_recipes[new_smiles] = (
                _combine_recipes(requested_recipes[new_smiles], recipe)
                if new_smiles in requested_recipes
                else recipe
            )
        return replace(self, rows=rows, requested_recipes=requested_recipes)


def create_table(recipe: Recipe, existing_file_names: Collection[str]) -> ResultTable:
    # Lower case, since some file systems are case-insensitive.
    slug = re.sub(r"[^a-z0-9]+", "-", recipe.name.lower())[:60].strip("-") or "recipe"
    file_name = f"results-{slug}.csv" if existing_file_names else DEFAULT_RESULTS_FILE_NAME
    suffix_number = 1
    while file_name in existing_file_names:
        suffix_number += 1
        file_name = f"results-{slug}-{suffix_number}.csv"
    return ResultTable(file_name, (), recipe)


def _combine_recipes(earlier_recipe: Recipe, later_recipe: Recipe) -> Recipe:
    """Return a recipe that requests the parts of both recipes."""
    if set(list_parts(later_recipe)) <= set(list_parts(earlier_recipe)):
        return earlier_recipe
    if set(list_parts(earlier_recipe)) <= set(list_parts(later_recipe)):
        return later_recipe
    combined_fields = {
        "name": f"{earlier_recipe.name}+{later_recipe.name}",
        "carriers": earlier_recipe.carriers + later_recipe.carriers,
        "spectrum": earlier_recipe.spectrum or later_recipe.spectrum,
    }
    return Recipe.model_validate(dict(later_recipe) | combined_fields)
