"""Helpers that run real DFT on small molecules."""

from functools import cache
from pathlib import Path

import pandas

from qcflow.engines.registry import make_engine
from qcflow.geometry.symmetry import get_standard_orientation
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.properties.columns import build_result_columns
from qcflow.recipe import Recipe, load_recipe
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.units import BOHR_ANGSTROM
from qcflow.workflow.molecule import compute_molecule

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
REFERENCE_LAMBDAS = pandas.read_csv(DATA_DIRECTORY / "lambda.csv", index_col="name")
NO_CURVATURE_CHECK = {"relaxation": {"curvature": "none"}}


@cache
def build_oriented_molecule(smiles):
    """Return the atomic numbers, the positions in bohr in standard orientation, and the mirror plane."""
    atoms = embed_molecule(smiles)
    return atoms.numbers, *get_standard_orientation(atoms.numbers, atoms.positions / BOHR_ANGSTROM)


def create_test_engine(smiles, resources=None, **settings):
    atomic_numbers, positions, mirror = build_oriented_molecule(smiles)
    return make_engine(atomic_numbers, Recipe(**settings), resources or Resources()), positions.copy(), mirror


def compute_test_record(smiles, project_directory, recipe=None, **settings):
    """Compute a molecule, and return its record and its result columns."""
    recipe = load_recipe(recipe) if recipe else Recipe(**settings)
    record = compute_molecule(
        RecordStore(project_directory, recipe.key, canonicalize_smiles(smiles)), recipe, Resources()
    )
    return record, build_result_columns(record, recipe)
