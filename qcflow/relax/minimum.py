"""Optimisation from an initial SCF result to a verified minimum of the lowest electronic state."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from qcflow.engines.base import Engine
from qcflow.engines.scf_result import ENERGY_RESOLUTION_EH, ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.internal_coordinates import InternalCoordinates
from qcflow.geometry.symmetry import symmetrize_vectors
from qcflow.recipe import Recipe
from qcflow.record import SIMILAR_ENERGY_EV
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.curvature import CurvatureResult, compute_frequencies, find_lowest_mode
from qcflow.relax.optimizer import StationaryPoint, relax_geometry
from qcflow.relax.reaction import StepCallback
from qcflow.relax.states import ENERGY_SCF_TOLERANCE, find_lowest_state
from qcflow.relax.surrogate import GradientHistory
from qcflow.units import HARTREE_EV

INITIAL_SCF_TOLERANCE = 2e-3

_MAX_RESTARTS = 5
_MAX_OTHER_IMAGINARY_MODES = 2  # followed from a saddle point, in addition to the lowest mode
_SADDLE_DISPLACEMENT_SIZE = 0.25  # bohr or radians, in the internal coordinate that changes most
_MIN_ENERGY_DECREASE_EH = 5e-6  # a smaller decrease does not indicate a distinct minimum


class DescentEndpoint(NamedTuple):
    """A minimum reached by one displacement along an imaginary mode of a saddle point."""

    energy: float
    positions: np.ndarray


@dataclass
class VerifiedMinimum:
    stationary_point: StationaryPoint
    neutral_state: ScfResult  # the closed-shell neutral at this geometry
    step_count: int  # summed over the relaxations that led to this minimum
    curvature: CurvatureResult | None = None
    saddle_energies: list[float] = field(default_factory=list)
    other_endpoints: list[DescentEndpoint] = field(default_factory=list)


def relax_with_recipe(
    engine: Engine,
    initial_state: ScfResult,
    recipe: Recipe,
    checkpoint: Checkpoint,
    gradient_histories: tuple[GradientHistory, ...],
    step_callback: StepCallback,
) -> StationaryPoint:
    """Relax `initial_state` with the step limit and the symmetry constraint that `recipe` implies."""
    # With no curvature check, rounding would otherwise decide whether an ion leaves a saddle point.
    keep_symmetry = recipe.relaxation.curvature == "none"
    return relax_geometry(
        engine,
        initial_state,
        recipe.limits.steps,
        checkpoint,
        gradient_histories=gradient_histories,
        step_callback=step_callback,
        keep_symmetry=keep_symmetry,
    )


def verify_minimum(
    engine: Engine,
    stationary_point: StationaryPoint,
    neutral_state: ScfResult,
    recipe: Recipe,
    checkpoint: Checkpoint,
    step_callback: StepCallback,
) -> VerifiedMinimum:
    """Continue from `stationary_point` until there is no lower electronic state and no imaginary mode.

    `neutral_state` is the closed-shell neutral at a nearby geometry. If no displacement lowers the energy of
    a saddle point, that point is returned, with `curvature.is_unstable` true.
    """
    # A restart reuses only the histories of other potential energy surfaces.
    gradient_histories = (
        stationary_point.gradient_histories[:-1]
        if stationary_point.optimiser == "guided"
        else stationary_point.gradient_histories
    )
    follower = SaddlePointFollower(engine, recipe, gradient_histories, step_callback)
    minimum = follower.descend_to_minimum(
        VerifiedMinimum(stationary_point, neutral_state, stationary_point.step_count), checkpoint
    )
    minimum.other_endpoints = [
        endpoint
        for endpoint in follower.endpoints
        if endpoint.energy != minimum.stationary_point.scf_result.energy
    ]
    return minimum


@dataclass(frozen=True)
class SaddlePointFollower:
    """Recursive descent from a saddle point along its imaginary modes.

    Each displacement has a separate checkpoint section, so that none can load the entries of another.
    """

    engine: Engine
    recipe: Recipe
    gradient_histories: tuple[GradientHistory, ...]
    step_callback: StepCallback
    restart_count: int = 0
    endpoints: list[DescentEndpoint] = field(default_factory=list)  # shared by all restarts

    def descend_to_minimum(self, candidate: VerifiedMinimum, checkpoint: Checkpoint) -> VerifiedMinimum:
        if candidate.stationary_point.scf_result.charge and (
            initial_state := _find_lower_state(self.engine, candidate, checkpoint)
        ):
            return self._restart_descent(candidate, self._relax_state(initial_state, checkpoint), checkpoint)
        if self.recipe.relaxation.curvature == "none":
            return candidate
        candidate.curvature = curvature = self._check_curvature(candidate.stationary_point, checkpoint)
        if not curvature.is_unstable:
            self._add_endpoint(candidate.stationary_point.scf_result)
            return candidate
        saddle_state = candidate.stationary_point.scf_result
        lowest_mode_displacement, *other_displacements = (
            _scale_displacement(self.engine, saddle_state, direction)
            for direction in (
                curvature.lowest_mode,
                *curvature.other_imaginary_modes[:_MAX_OTHER_IMAGINARY_MODES],
            )
        )
        if not _breaks_mirror(saddle_state, lowest_mode_displacement):
            other_displacements.append(-lowest_mode_displacement)
        # The lowest mode need not lead to the lowest minimum, but only its CalculationError is propagated.
        best_minimum = self._follow_displacement(
            candidate, lowest_mode_displacement, candidate, checkpoint.get_section("lowest_mode")
        )
        for index, displacement in enumerate(other_displacements):
            section = checkpoint.get_section(f"displacement{index}")
            if "is_discarded" in section:
                self.endpoints.extend(
                    map(DescentEndpoint, section["energies"].tolist(), section["positions"])
                )
                continue
            previous_best = best_minimum
            endpoint_count = len(self.endpoints)
            with suppress(CalculationError):
                best_minimum = self._follow_displacement(candidate, displacement, previous_best, section)
            if best_minimum is previous_best:
                new_endpoints = self.endpoints[endpoint_count:]
                section.clear_section()
                section.write_entries(
                    is_discarded=True,
                    energies=[endpoint.energy for endpoint in new_endpoints],
                    positions=[endpoint.positions for endpoint in new_endpoints],
                )
        return best_minimum

    def _follow_displacement(
        self,
        saddle: VerifiedMinimum,
        displacement: np.ndarray,
        best_minimum: VerifiedMinimum,
        checkpoint: Checkpoint,
    ) -> VerifiedMinimum:
        """Return the minimum reached from `displacement`, or `best_minimum` if that is at least as low."""
        saddle_state = saddle.stationary_point.scf_result
        final_point = self._relax_state(
            _displace_along_mode(self.engine, saddle_state, displacement, checkpoint), checkpoint
        )
        best_energy = best_minimum.stationary_point.scf_result.energy
        if final_point.scf_result.energy > best_energy - _MIN_ENERGY_DECREASE_EH:
            energy_difference_eh = final_point.scf_result.energy - best_energy
            has_similar_energy = (
                ENERGY_RESOLUTION_EH < energy_difference_eh < SIMILAR_ENERGY_EV / HARTREE_EV
                and best_minimum is not saddle
            )
            # A displacement that preserves a symmetry can lead to another saddle point.
            if has_similar_energy and not self._check_curvature(final_point, checkpoint).is_unstable:
                self._add_endpoint(final_point.scf_result)
            return best_minimum
        updated_saddle = replace(saddle, saddle_energies=[*saddle.saddle_energies, saddle_state.energy])
        return self._restart_descent(updated_saddle, final_point, checkpoint)

    def _check_curvature(self, stationary_point: StationaryPoint, checkpoint: Checkpoint) -> CurvatureResult:
        compute_curvature = (
            compute_frequencies if self.recipe.relaxation.curvature == "frequencies" else find_lowest_mode
        )
        return compute_curvature(self.engine, stationary_point, checkpoint.get_section("curvature"))

    def _add_endpoint(self, scf_result: ScfResult) -> None:
        self.endpoints.append(DescentEndpoint(scf_result.energy, scf_result.positions))

    def _relax_state(self, initial_state: ScfResult, checkpoint: Checkpoint) -> StationaryPoint:
        section = checkpoint.get_section("relax")
        return relax_with_recipe(
            self.engine, initial_state, self.recipe, section, self.gradient_histories, self.step_callback
        )

    def _restart_descent(
        self, previous_candidate: VerifiedMinimum, stationary_point: StationaryPoint, checkpoint: Checkpoint
    ) -> VerifiedMinimum:
        if self.restart_count == _MAX_RESTARTS:
            raise CalculationError(
                "optimisation", f"no minimum was reached after {_MAX_RESTARTS} restarts of the relaxation"
            )
        neutral_state = (
            previous_candidate.neutral_state
            if stationary_point.scf_result.charge
            else stationary_point.scf_result
        )
        candidate = VerifiedMinimum(
            stationary_point,
            neutral_state,
            previous_candidate.step_count + stationary_point.step_count,
            saddle_energies=previous_candidate.saddle_energies,
        )
        return replace(self, restart_count=self.restart_count + 1).descend_to_minimum(
            candidate, checkpoint.get_section("restart")
        )


def _find_lower_state(engine: Engine, candidate: VerifiedMinimum, checkpoint: Checkpoint) -> ScfResult | None:
    """Return a lower state of the ion at the geometry of `candidate`, or None.

    Also recompute `candidate.neutral_state` at that geometry, since its orbitals provide the guesses.
    """
    ion_state = candidate.stationary_point.scf_result
    candidate.neutral_state = checkpoint.load_or_compute(
        "neutral",
        lambda: engine.run_scf(
            ion_state.positions,
            guess=candidate.neutral_state,
            mirror=ion_state.mirror,
            tolerance=ENERGY_SCF_TOLERANCE,
        ),
    )
    lowest_state = checkpoint.load_or_compute(
        "lowest_state",
        lambda: find_lowest_state(engine, candidate.neutral_state, ion_state.charge, current_state=ion_state),
    )
    return lowest_state if lowest_state.energy < ion_state.energy else None


def _scale_displacement(engine: Engine, saddle_state: ScfResult, direction: np.ndarray) -> np.ndarray:
    """Scale `direction` so that its largest internal-coordinate change is `+_SADDLE_DISPLACEMENT_SIZE`."""
    geometry = InternalCoordinates(engine.atomic_numbers, saddle_state.positions).evaluate_geometry(
        saddle_state.positions
    )
    internal_step = geometry.wilson_matrix @ direction.ravel()
    # A stretch is ten times as stiff as a torsion, so it gets a smaller displacement.
    limiting_step = max(
        internal_step,
        internal_step * np.sqrt(geometry.coordinates.force_constants / 0.03),
        key=lambda step: np.abs(step).max(),
    )
    return direction * _SADDLE_DISPLACEMENT_SIZE / limiting_step[np.abs(limiting_step).argmax()]


def _breaks_mirror(saddle_state: ScfResult, displacement: np.ndarray) -> bool:
    """Return whether `displacement` is antisymmetric, so that its negative leads to the mirror image."""
    return bool(
        np.linalg.norm(symmetrize_vectors(displacement, saddle_state.mirror))
        < 0.1 * np.linalg.norm(displacement)
    )


def _displace_along_mode(
    engine: Engine, saddle_state: ScfResult, displacement: np.ndarray, checkpoint: Checkpoint
) -> ScfResult:
    positions = (
        InternalCoordinates(engine.atomic_numbers, saddle_state.positions)
        .evaluate_geometry(saddle_state.positions)
        .apply_step(displacement)
    )
    return checkpoint.load_or_compute(
        "displaced_state",
        lambda: engine.run_scf(
            positions, saddle_state.charge, guess=saddle_state, tolerance=INITIAL_SCF_TOLERANCE
        ),
    )
