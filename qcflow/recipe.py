"""The calculation protocol as frozen, validated models, and the keys of its stored results."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from qcflow.utils.toml import find_builtin_files, load_toml_model

Carrier = Literal["hole", "electron"]
CARRIER_CHARGES: dict[Carrier, int] = {"hole": 1, "electron": -1}
DEFAULT_RECIPE = "lambda"

# A user's .pyscf_conf.py can redefine `b3lyp`, so that name is never passed to PySCF.
_FUNCTIONAL_ALIASES = {"b3lyp": "b3lypg", "pbe1pbe": "pbe0", "camb3lyp": "cam-b3lyp"}
# Characters in names copied from papers: omega, the Unicode hyphens and dashes, and the asterisk operator.
_ASCII_TRANSLATION_TABLE = str.maketrans("ω‐‑–−∗", "w----*")


def _normalise_choice(value: object) -> object:
    """Convert a string, or each in a list, to lower case without parentheses: `D3(BJ)` becomes `d3bj`."""
    if isinstance(value, list | tuple):
        return [_normalise_choice(item) for item in value]
    return re.sub(r"[()\s]", "", value.lower()) if isinstance(value, str) else value


_CASE_INSENSITIVE = BeforeValidator(_normalise_choice)


class ConfigSection(BaseModel):
    """Base class of TOML sections: immutable, and rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Method(ConfigSection):
    """The level of theory. Names are case-insensitive, and are stored in normalised form.

    Parameters
    ----------
    functional
        The exchange-correlation functional: a name or a PySCF formula. "b3lyp" is stored as "b3lypg",
        the VWN-RPA form.
    basis
        The name of a PySCF orbital basis set. "(d)" is stored as "*", and "(d,p)" as "**".
    dispersion
        The dispersion correction: "none", "d3bj", "d3zero" or "d4".
    engine
        "tuned", "pyscf" for unmodified PySCF, or the name of an engine that a plugin registers.
    """

    functional: str = "b3lypg"
    basis: str = "3-21g*"
    dispersion: Annotated[Literal["none", "d3bj", "d3zero", "d4"], _CASE_INSENSITIVE] = "none"
    # Any name validates, so that a plugin's stored results load without the plugin. The schema lists the
    # built-in names, and `engines.registry.check_engine` rejects an unregistered one before any calculation.
    engine: Annotated[str, _CASE_INSENSITIVE] = Field(
        default="tuned", json_schema_extra={"enum": ["tuned", "pyscf"]}
    )

    @field_validator("functional")
    @classmethod
    def _normalise_functional(cls, name: str) -> str:
        name = name.strip().lower().translate(_ASCII_TRANSLATION_TABLE)
        return _FUNCTIONAL_ALIASES.get(name, name)

    @field_validator("basis")
    @classmethod
    def _normalise_basis(cls, name: str) -> str:
        name = name.strip().lower().translate(_ASCII_TRANSLATION_TABLE).replace(" ", "")
        name = re.sub(r"^def2[-_]?", "def2-", name)
        # PySCF defines more elements for the names with asterisks.
        return name.replace("g(d,p)", "g**").replace("g(d)", "g*").replace("g(*)", "g*")


class Structure(ConfigSection):
    """The settings that generate the initial geometry from a SMILES.

    Parameters
    ----------
    conformers
        The maximum number of conformers to generate, from 1 to 1000. 1 disables the conformer search.
    seed
        The random seed of the conformer search, from 1 to 2**20.
    trim_side_chains
        Whether to replace each pendant alkyl group by methyl before the DFT calculations.
    """

    conformers: int = Field(default=30, ge=1, le=1000, strict=True)
    seed: int = Field(default=1, ge=1, le=2**20, strict=True)
    trim_side_chains: bool = Field(default=False, strict=True)


class Relaxation(ConfigSection):
    """The settings of the geometry optimisations.

    Parameters
    ----------
    curvature
        The check that a stationary point is a minimum: "lowest-mode" searches for the lowest Hessian
        eigenvalue, "frequencies" computes all harmonic frequencies, and "none" accepts saddle points.
    """

    curvature: Annotated[Literal["none", "lowest-mode", "frequencies"], _CASE_INSENSITIVE] = "lowest-mode"


class Spectrum(ConfigSection):
    """The settings of the TD-DFT singlet excitations at the neutral minimum.

    Parameters
    ----------
    tda
        Whether to use the Tamm-Dancoff approximation.
    cutoff_ev
        The excitation energy in eV below which the `sum_f` column sums oscillator strengths; at most 12.
    """

    tda: bool = Field(default=False, strict=True)
    cutoff_ev: float = Field(default=3.54, gt=0, le=12)

    @property
    def key(self) -> str:
        """The hash of these settings, which identifies the spectrum within a record."""
        return _hash_settings(self.model_dump())


class Limits(ConfigSection):
    """Iteration limits. They determine whether a calculation fails, never the value of its result.

    Parameters
    ----------
    scf_cycles
        The maximum number of cycles of an SCF, and of each of its fallbacks.
    steps
        The maximum number of steps of each geometry optimisation.
    """

    scf_cycles: int = Field(default=60, ge=1, strict=True)
    steps: int = Field(default=150, ge=1, strict=True)


class Recipe(ConfigSection):
    """The calculation protocol: every setting that can change a result, and no hardware setting.

    Parameters
    ----------
    name
        The label in the `recipe` column. `load_recipe` defaults it to the stem of the file name.
    description
        Free text, which no calculation uses.
    carriers
        The ions to compute: "hole" (the cation), "electron" (the anion) or both. Stored in that order.
    method
        The level of theory.
    structure
        The generation of the initial geometry.
    relaxation
        The check for saddle points.
    spectrum
        The TD-DFT settings, or None to compute no spectrum.
    limits
        The iteration limits.
    """

    name: str = "custom"
    description: str = ""
    carriers: Annotated[tuple[Carrier, ...], _CASE_INSENSITIVE] = Field(
        default=("hole", "electron"), min_length=1
    )
    method: Method = Method()
    structure: Structure = Structure()
    relaxation: Relaxation = Relaxation()
    spectrum: Spectrum | None = None
    limits: Limits = Limits()

    @field_validator("carriers")
    @classmethod
    def _sort_carriers(cls, carriers: tuple[Carrier, ...]) -> tuple[Carrier, ...]:
        return tuple(carrier for carrier in CARRIER_CHARGES if carrier in carriers)

    @property
    def key(self) -> str:
        """The hash of the settings that affect geometries and energies; equal keys share records.

        Default values are excluded, so that adding an option does not change the key of stored results.
        """
        return _hash_settings(
            self.model_dump(include={"method", "structure", "relaxation"}, exclude_defaults=True)
        )

    @property
    def level_of_theory(self) -> str:
        """The functional, dispersion correction and basis set, such as "pbe0-d3bj/def2-svp"."""
        method = self.method
        dispersion = "" if method.dispersion == "none" else f"-{method.dispersion}"
        return f"{method.functional}{dispersion}/{method.basis}"


def find_builtin_recipes() -> dict[str, Path]:
    return find_builtin_files("recipes")


def load_recipe(recipe: Recipe | str | Path = DEFAULT_RECIPE) -> Recipe:
    """Load a built-in recipe or a TOML file.

    Parameters
    ----------
    recipe
        The name of a built-in recipe, the path of a TOML file, or a `Recipe`, which is returned unchanged.
        A built-in name takes precedence over a file of that name, unless it is passed as a `Path`.

    Returns
    -------
    Recipe
        The validated recipe.

    Raises
    ------
    InputError
        If `recipe` is neither a built-in name nor a file, or the file is not a valid recipe.
    """
    if isinstance(recipe, Recipe):
        return recipe
    return load_toml_model(Recipe, recipe, find_builtin_recipes(), label="recipe", name_field="name")


def _hash_settings(settings: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
