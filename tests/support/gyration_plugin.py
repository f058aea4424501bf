"""A property registered from outside qcflow: the radius of gyration of the neutral minimum."""

import os

import numpy as np

from qcflow.errors import CalculationError
from qcflow.properties.registry import PartSpec, register_part
from qcflow.workflow.registry import register_calculation

# The calculation fails under a lower step limit, so that a test can retry it with a higher one.
MIN_STEP_LIMIT = 100


def compute_gyration(context, neutral, reference, checkpoint):
    if context.recipe.limits.steps < MIN_STEP_LIMIT:
        raise CalculationError("optimisation", "step limit too low")
    positions = np.array(neutral.positions_angstrom)
    return {"radius_angstrom": np.sqrt(positions.var(axis=0).sum()), "pid": os.getpid()}


def build_gyration_columns(record, recipe):
    result = record.plugin_results.get("gyration") if record else None
    return {"gyration_radius_angstrom": result["radius_angstrom"] if result else None}


def list_gyration_flags(record):
    return ["compact"] if record.plugin_results["gyration"]["radius_angstrom"] < 1 else []


register_part(
    PartSpec(
        name="gyration",
        relative_cost=0.01,
        is_requested=lambda recipe: "gyration" in recipe.name.split("+"),
        build_columns=build_gyration_columns,
        list_flags=list_gyration_flags,
        unreliable_flags=("compact",),
    )
)
register_calculation("gyration", compute_gyration)
