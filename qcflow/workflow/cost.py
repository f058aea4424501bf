"""Run time and memory estimates from molecule size. Each engine declares its relative cost."""

import re

from qcflow.engines.method import get_relative_basis_size
from qcflow.engines.registry import get_engine_spec
from qcflow.properties.registry import get_part_spec
from qcflow.recipe import Method, Recipe

# The single-core time of the default recipe is a polynomial in the relative basis size. It is fitted to the
# total time of datasets/, including saddle points, and to rubrene.
_REFERENCE_BASIS_FUNCTION_COUNT = 120
_SECONDS_BY_POWER = {1: 10.0, 3: 36.0}
_CURVATURE_FACTORS = {"none": 0.7, "lowest-mode": 1.0, "frequencies": 5.0}
_MEMORY_BASE_MB = 700
_MEMORY_AT_70_ATOMS_MB = 2500
_MEMORY_POWER = 2.3

# Basis functions per atom in the default basis.
_HYDROGEN_FUNCTION_COUNT = 2
_FIRST_ROW_FUNCTION_COUNT = 9
_HEAVIER_ATOM_FUNCTION_COUNT = 18
_HEAVY_ATOM_PATTERN = re.compile(r"\[\d*(?!H[^a-z])([A-Za-z][a-z]?)[^\]]*\]|(Cl|Br|[BCNOFPSIbcnops])")
_FIRST_ROW_SYMBOLS = frozenset("BCNOFbcno")


def estimate_core_seconds(smiles: str, atom_count: int, recipe: Recipe, parts: list[str]) -> float:
    relative_size = (
        count_basis_functions(smiles, atom_count)
        * get_relative_basis_size(recipe.method.basis)
        / _REFERENCE_BASIS_FUNCTION_COUNT
    )
    seconds = sum(factor * relative_size**power for power, factor in _SECONDS_BY_POWER.items())
    seconds *= _CURVATURE_FACTORS[recipe.relaxation.curvature]
    seconds *= get_engine_spec(recipe.method.engine).estimate_relative_cost(recipe.method)
    return seconds * sum(get_part_spec(part).relative_cost for part in parts)


def estimate_memory_mb(atom_count: int, basis: str = Method().basis) -> int:
    """Estimate the memory that holds all tensors. With less, the engine writes them to scratch files."""
    relative_size = atom_count * get_relative_basis_size(basis) / 70
    return int(_MEMORY_BASE_MB + _MEMORY_AT_70_ATOMS_MB * relative_size**_MEMORY_POWER)


def count_basis_functions(smiles: str, atom_count: int) -> int:
    """Count the functions in the default basis. A regex avoids parsing up to 100,000 SMILES again."""
    heavy_symbols = [
        bracket_symbol or organic_subset_symbol
        for bracket_symbol, organic_subset_symbol in _HEAVY_ATOM_PATTERN.findall(smiles)
    ]
    heavy_function_count = sum(
        _FIRST_ROW_FUNCTION_COUNT if symbol in _FIRST_ROW_SYMBOLS else _HEAVIER_ATOM_FUNCTION_COUNT
        for symbol in heavy_symbols
    )
    return heavy_function_count + _HYDROGEN_FUNCTION_COUNT * (atom_count - len(heavy_symbols))
