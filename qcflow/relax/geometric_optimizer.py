"""Fallback optimisation with geomeTRIC, for relaxations in which the xTB surrogate fails."""

import logging
import tempfile
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from qcflow.engines.base import Engine
from qcflow.engines.scf_result import ScfResult
from qcflow.errors import CalculationError
from qcflow.geometry.symmetry import symmetrize_vectors
from qcflow.relax.checkpoint import Checkpoint
from qcflow.relax.reaction import ReactionMonitor
from qcflow.units import BOHR_ANGSTROM

_CONVERGENCE_CRITERIA = {
    "convergence_energy": 3e-6,
    "convergence_grms": 5e-5,
    "convergence_gmax": 1e-4,
    "convergence_drms": 1.2e-3,
    "convergence_dmax": 1.8e-3,
}


class _StepLimitError(Exception):
    pass


def relax_with_geometric(
    engine: Engine,
    initial_state: ScfResult,
    max_steps: int,
    checkpoint: Checkpoint,
    reaction_monitor: ReactionMonitor,
) -> tuple[ScfResult, np.ndarray | None, int]:
    """Return the last SCF result, its gradient (None if not converged) and the step count."""
    # geomeTRIC's entry point would reset the logging configuration, so the optimiser is assembled here.
    import geometric

    logging.getLogger("geometric").setLevel(logging.CRITICAL)
    if "step_count" not in checkpoint:
        checkpoint.write_entries(initial_state, step_count=0, is_converged=False)

    def get_latest_state() -> ScfResult:
        return checkpoint.load_scf_result() or initial_state

    class GeometricEngineAdapter(geometric.engine.Engine):
        def calc_new(self, coordinates: np.ndarray, _scratch_directory: str) -> dict[str, Any]:
            if checkpoint["step_count"] >= max_steps:
                raise _StepLimitError
            positions = symmetrize_vectors(coordinates.reshape(-1, 3), initial_state.mirror)
            scf_result = engine.run_scf(
                positions, initial_state.charge, guess=get_latest_state(), mirror=initial_state.mirror
            )
            checkpoint.write_entries(
                scf_result,
                gradient=engine.compute_gradient(scf_result),
                step_count=checkpoint["step_count"] + 1,
            )
            reaction_monitor.observe_step(positions)
            return {"energy": scf_result.energy, "gradient": checkpoint["gradient"].ravel()}

    # A resumed relaxation may take no further step, so the current geometry is checked too.
    reaction_monitor.observe_step(get_latest_state().positions)
    if not checkpoint["is_converged"]:
        molecule = geometric.molecule.Molecule()
        molecule.elem = [chemical_symbols[atomic_number] for atomic_number in engine.atomic_numbers]
        molecule.xyzs = [get_latest_state().positions * BOHR_ANGSTROM]
        coordinates = geometric.internal.DelocalizedInternalCoordinates(molecule, build=True, connect=True)
        settings = geometric.params.OptParams(maxiter=max_steps + 1, **_CONVERGENCE_CRITERIA)
        try:
            with tempfile.TemporaryDirectory(prefix="qcflow-") as scratch_directory:
                positions = get_latest_state().positions.ravel().copy()
                geometric.optimize.Optimize(
                    positions,
                    molecule,
                    coordinates,
                    GeometricEngineAdapter(molecule),
                    scratch_directory,
                    settings,
                )
        except _StepLimitError:
            return get_latest_state(), None, int(checkpoint["step_count"])
        except (geometric.errors.Error, np.linalg.LinAlgError) as error:
            raise CalculationError("optimisation", f"geomeTRIC failed: {error!r}") from None
        checkpoint.write_entries(is_converged=True)
    return get_latest_state(), checkpoint["gradient"], int(checkpoint["step_count"])
