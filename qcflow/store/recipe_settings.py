"""A recipe's settings as text, so that an exported row identifies its protocol without the project."""

from collections.abc import Mapping
from functools import cache

from qcflow.recipe import Recipe, find_builtin_recipes, load_recipe

SETTINGS_COLUMN = "recipe_settings"

_LEVEL_FIELDS = {"functional", "basis", "dispersion"}
_SPECTRUM_PREFIX = "; spectrum: "


@cache
def format_settings(recipe: Recipe) -> str:
    """Format the non-default options other than the level of theory, then all options of any spectrum."""
    sections = recipe.model_dump(include={"method", "structure", "relaxation"}, exclude_defaults=True)
    options = {name: value for section in sections.values() for name, value in section.items()}
    settings_text = _format_options({name: options[name] for name in options if name not in _LEVEL_FIELDS})
    spectrum_text = (
        _SPECTRUM_PREFIX + _format_options(recipe.spectrum.model_dump()) if recipe.spectrum else ""
    )
    return (settings_text or "default settings") + spectrum_text


def split_settings(text: str) -> tuple[str, str]:
    """Split the result of `format_settings` into general and spectrum settings; the latter may be ''."""
    settings_text, _, spectrum_text = text.lower().partition(_SPECTRUM_PREFIX)
    return settings_text, spectrum_text


def is_identified_by_name(recipe: Recipe) -> bool:
    """Return whether `recipe` has the name and the settings of a built-in recipe, unlike an edited copy."""
    builtin_recipe = find_builtin_recipe(recipe.name)
    return builtin_recipe is not None and format_settings(builtin_recipe) == format_settings(recipe)


@cache
def find_builtin_recipe(name: str) -> Recipe | None:
    """Return the built-in recipe for `name`, which may be a combination: `lambda-hole+lambda-electron`."""
    component_names = name.split("+")
    if not all(component_name in find_builtin_recipes() for component_name in component_names):
        return None
    recipes = [load_recipe(component_name) for component_name in component_names]
    return next((recipe for recipe in recipes if recipe.spectrum), recipes[0])


def _format_options(options: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {value}".lower() for name, value in sorted(options.items()))
