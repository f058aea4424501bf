"""Test whether a stationary point is a minimum, from a few DFT gradients or from the full Hessian."""

from dataclasses import dataclass, replace

import numpy as np

from qcflow.engines.base import Engine
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.hessian_probe import HessianProbe
from qcflow.relax.optimizer import StationaryPoint

# A smaller imaginary frequency is within the numerical noise of the DFT grid.
MIN_IMAGINARY_CM = 30.0
_MAX_WEAK_INSTABILITY_CM = 100.0  # coarse numerics can produce a spurious imaginary mode up to this
_MAX_PROBE_COUNT = 12
# The third imaginary mode of the 3-aminothiophene anion first appears at the sixth probe.
_MIN_SADDLE_PROBE_COUNT = 5
_MIN_STRONG_SADDLE_PROBE_COUNT = 8
_LOWEST_MODE_TOLERANCE_CM = 5.0
_OTHER_MODES_TOLERANCE_CM = 20.0


@dataclass(frozen=True)
class CurvatureResult:
    lowest_wavenumber_cm: float  # upper bound from the probed subspace; negative if imaginary
    lowest_mode: np.ndarray
    other_imaginary_modes: np.ndarray  # [mode, atom, 3]: beyond _MAX_WEAK_INSTABILITY_CM, lowest first
    frequencies_cm: list[float] | None

    @property
    def is_unstable(self) -> bool:
        return self.lowest_wavenumber_cm < -MIN_IMAGINARY_CM


def find_lowest_mode(
    engine: Engine, stationary_point: StationaryPoint, checkpoint: Checkpoint
) -> CurvatureResult:
    """Find the lowest vibrational mode by a Krylov search with finite-difference DFT gradients."""
    with engine.use_coarse_numerics() as has_shifted_gradients:
        probe = HessianProbe(
            engine, stationary_point, checkpoint, has_shifted_gradients=has_shifted_gradients
        )
    if probe.has_small_gap:
        min_probe_count = 6
    elif stationary_point.scf_result.charge < 0:
        # An added electron buckles a planar ring by π*/σ* mixing, and xTB can predict that mode to be stiff.
        min_probe_count = 4 if stationary_point.scf_result.mirror else 3
    else:
        min_probe_count = 2
    noise_cm = MIN_IMAGINARY_CM
    recomputed_result = None
    while True:
        with engine.use_coarse_numerics():
            search_result = _search_lowest_mode(probe, min_probe_count, noise_cm)
        if search_result.lowest_wavenumber_cm >= -noise_cm:
            return recomputed_result or search_result
        if not has_shifted_gradients or search_result.lowest_wavenumber_cm < -_MAX_WEAK_INSTABILITY_CM:
            return search_result
        # Following a weak mode can change λ, so its wavenumber is recomputed with the default numerics.
        recomputed_wavenumber_cm = HessianProbe(engine, stationary_point, checkpoint).compute_wavenumber(
            search_result.lowest_mode, f"confirmation{probe.probe_count}"
        )
        recomputed_result = replace(search_result, lowest_wavenumber_cm=recomputed_wavenumber_cm)
        if recomputed_result.is_unstable:
            return recomputed_result
        # Raise the threshold, so that the search continues beyond the spurious mode.
        noise_cm = float(np.hypot(search_result.lowest_wavenumber_cm, MIN_IMAGINARY_CM))


def _search_lowest_mode(probe: HessianProbe, min_probe_count: int, noise_cm: float) -> CurvatureResult:
    """Probe until an imaginary mode beyond `noise_cm` has converged, or no direction may be unstable."""
    unstable_wavenumber_history: list[np.ndarray] = []
    while probe.probe_count < _MAX_PROBE_COUNT:
        proposals = [block.propose_direction(noise_cm) for block in probe.blocks]
        is_every_block_probed = all(
            block.trial_vectors.shape[1] >= min(2, len(block.model_curvatures)) for block in probe.blocks
        )
        is_search_complete = (
            is_every_block_probed
            and probe.probe_count >= min_probe_count
            and not any(may_be_unstable for _, may_be_unstable in proposals)
        )
        if is_search_complete or not any(direction.any() for direction, _ in proposals):
            break
        probe.apply_hessian([direction for direction, _ in proposals])
        if (wavenumbers := probe.compute_vibrations()[0])[0] < -noise_cm:
            unstable_wavenumber_history.append(wavenumbers)
        # The first imaginary mode to appear need not be the lowest, and may lead to a higher minimum.
        min_unstable_probe_count = (
            _MIN_STRONG_SADDLE_PROBE_COUNT
            if wavenumbers[0] < -_MAX_WEAK_INSTABILITY_CM
            else _MIN_SADDLE_PROBE_COUNT
        )
        if len(unstable_wavenumber_history) >= min_unstable_probe_count and _have_modes_converged(
            *unstable_wavenumber_history[-2:]
        ):
            break
    return _build_curvature_result(probe, is_full_hessian=False)


def _have_modes_converged(previous_cm: np.ndarray, current_cm: np.ndarray) -> bool:
    """Return whether the lowest mode and every other strongly imaginary mode changed within tolerance."""
    strong_mode_count = np.count_nonzero(current_cm < -_MAX_WEAK_INSTABILITY_CM)
    changes_cm = previous_cm - current_cm[: len(previous_cm)]
    return bool(
        changes_cm[0] < _LOWEST_MODE_TOLERANCE_CM
        and (changes_cm[1:strong_mode_count] < _OTHER_MODES_TOLERANCE_CM).all()
    )


def compute_frequencies(
    engine: Engine, stationary_point: StationaryPoint, checkpoint: Checkpoint
) -> CurvatureResult:
    """Compute all harmonic frequencies by central differences of DFT gradients."""
    probe = HessianProbe(engine, stationary_point, checkpoint, use_central_differences=True)
    for mode_index in range(max(len(block.model_curvatures) for block in probe.blocks)):
        probe.apply_hessian(
            [1.0 * (np.arange(len(block.model_curvatures)) == mode_index) for block in probe.blocks]
        )
    return _build_curvature_result(probe, is_full_hessian=True)


def _build_curvature_result(probe: HessianProbe, is_full_hessian: bool) -> CurvatureResult:
    wavenumbers, modes = probe.compute_vibrations()
    other_imaginary_modes = modes[1:][wavenumbers[1:] < -_MAX_WEAK_INSTABILITY_CM]
    return CurvatureResult(
        float(wavenumbers[0]),
        modes[0],
        other_imaginary_modes,
        wavenumbers.tolist() if is_full_hessian else None,
    )
