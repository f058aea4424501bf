"""The protocol that computed each row's labels, and the check that pooled rows share one."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from qcflow.errors import InputError
from qcflow.molecules.readers.cell_types import is_missing
from qcflow.recipe import Method, Recipe
from qcflow.store.recipe_settings import find_builtin_recipe, format_settings, split_settings

UNSTATED_LEVEL = "not stated"


@dataclass(frozen=True)
class LabelProtocol:
    """The source, level of theory and recipe of a row's labels.

    `recipe_name` is '' if the row states none. `settings` and `spectrum` list the non-default options
    other than the level of theory; `settings` is '' if only the recipe's name is known.
    """

    source: str
    level: str
    recipe_name: str = ""
    settings: str = ""
    spectrum: str = ""

    @classmethod
    def from_recipe(cls, source: str, recipe: Recipe) -> "LabelProtocol":
        settings, spectrum = split_settings(format_settings(recipe))
        return cls(source, recipe.level_of_theory, _normalise_name(recipe.name), settings, spectrum)

    @property
    def is_level_stated(self) -> bool:
        return not self.level.startswith(UNSTATED_LEVEL)

    def matches_recipe(self, other: "LabelProtocol") -> bool:
        """Compare the settings if both are known, and otherwise the recipe names. Ignores `level`."""
        if self.settings and other.settings:
            return self.settings == other.settings
        if not (self.recipe_name and other.recipe_name):
            return True
        # Every unnamed Recipe has the default name, so that name identifies no settings.
        is_identifying = self.recipe_name != Recipe().name or self.source == other.source
        return is_identifying and self.recipe_name == other.recipe_name

    def matches_protocol(self, other: "LabelProtocol") -> bool:
        is_same_spectrum = self.spectrum == other.spectrum or not (self.spectrum and other.spectrum)
        is_same_level = self.level == other.level and (self.is_level_stated or self.source == other.source)
        return is_same_level and is_same_spectrum and self.matches_recipe(other)

    def __str__(self) -> str:
        level = self.level if self.is_level_stated else f"level_of_theory {UNSTATED_LEVEL}"
        details = ", ".join(filter(None, [level, self.settings, self.spectrum]))
        description = f"recipe '{self.recipe_name}' ({details})" if self.recipe_name else details
        return f"{description} in {self.source}"


def parse_protocol(
    source: str, level_cell: str, recipe_cell: str, settings_cell: str, recipe: Recipe | None
) -> LabelProtocol:
    """Parse a row's `level_of_theory`, `recipe` and `recipe_settings` cells. `recipe` is the project's."""
    name = "" if is_missing(recipe_cell) else _normalise_name(recipe_cell)
    recipe = recipe or find_builtin_recipe(name)
    protocol = (
        LabelProtocol.from_recipe(source, recipe)
        if recipe
        else LabelProtocol(source, f"{UNSTATED_LEVEL} in {source}")
    )
    if not is_missing(settings_cell):
        settings, spectrum = split_settings(settings_cell)
        protocol = replace(protocol, settings=settings, spectrum=spectrum)
    return replace(
        protocol,
        level=normalise_level_of_theory(level_cell) or protocol.level,
        recipe_name=name or protocol.recipe_name,
    )


@cache
def normalise_level_of_theory(text: str) -> str:
    """Convert a level such as B3LYP/6-31G(d) to a project's spelling. Return '' for a missing value."""
    functional, slash, basis = text.partition("/")
    if is_missing(text) or not slash:
        return "" if is_missing(text) else text.lower()
    return Recipe(method=Method(functional=functional, basis=basis)).level_of_theory


def find_conflicts(protocols: Iterable[LabelProtocol]) -> list[LabelProtocol]:
    """Return the first two incompatible protocols, or an empty list if all are compatible."""
    # `matches_protocol` is not transitive (a row without a recipe matches any), so compare all pairs.
    previous_protocols: list[LabelProtocol] = []
    for protocol in dict.fromkeys(protocols):
        if conflict := next(
            (other for other in previous_protocols if not other.matches_protocol(protocol)), None
        ):
            return [conflict, protocol]
        previous_protocols.append(protocol)
    return []


def require_one_protocol(protocols: Iterable[LabelProtocol]) -> None:
    if not (conflicts := find_conflicts(protocols)):
        return
    first, second = conflicts
    if first.source != second.source:
        remedies = [f"Give only one of {first.source} and {second.source}"]
    elif first.recipe_name != second.recipe_name:
        remedies = ["Choose one with --recipe NAME"]
    else:
        remedies = ["Remove the rows of one"]
    if not (first.is_level_stated and second.is_level_stated):
        remedies.append("give each table the same level_of_theory column")
    raise InputError(
        f"the levels of theory or recipes differ, so the labels are not comparable: {first}; {second}. "
        f"{', '.join(remedies)}, or pool them with --mix-levels"
    )


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
