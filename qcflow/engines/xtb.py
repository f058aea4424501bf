"""GFN2-xTB, which ranks conformers and is the surrogate model for DFT. Atomic units throughout."""

from functools import lru_cache
from typing import Any

import numpy as np
from tblite.exceptions import TBLiteRuntimeError
from tblite.interface import Calculator, Result

from qcflow.engines.xtb_blas import use_optimized_blas
from qcflow.errors import CalculationError
from qcflow.geometry.internal_coordinates import InternalCoordinates
from qcflow.geometry.quasi_newton import minimize_energy

_BOLTZMANN_EH_PER_K = 3.166811563e-6
# Covers the three charge states at an accepted geometry and one rejected geometry.
_MAX_CACHED_RESULTS = 4


class XtbCalculator:
    """GFN2-xTB for one molecule and charge. Each call restarts from the previous wavefunction."""

    def __init__(self, atomic_numbers: np.ndarray, charge: int = 0, temperature_k: float = 300.0) -> None:
        self.atomic_numbers = np.asarray(atomic_numbers)
        self.charge = charge
        self._temperature_k = temperature_k
        self._calculator: Calculator | None = None
        self._last_result: Result | None = None

    def compute_energy_and_gradient(self, positions: np.ndarray) -> tuple[float, np.ndarray]:
        result = self._run_singlepoint(positions)
        return float(result["energy"]), result["gradient"]

    def compute_properties(self, positions: np.ndarray) -> dict[str, Any]:
        """Compute tblite's results by name: energy, gradient, charges, bond-orders, orbital-energies etc."""
        return self._run_singlepoint(positions).dict()

    def compute_gap(self, positions: np.ndarray) -> float:
        """Compute the HOMO-LUMO gap of a closed shell in Eh; infinite if the basis has no LUMO."""
        result = self._run_singlepoint(positions)
        occupied_count = round(result["orbital-occupations"].sum() / 2)
        mo_energy = result["orbital-energies"]
        return float(mo_energy[occupied_count:].min(initial=np.inf) - mo_energy[occupied_count - 1])

    def optimize_geometry(
        self, positions: np.ndarray, tolerance: float = 1e-7, max_steps: int = 200
    ) -> tuple[np.ndarray, float]:
        """Return the optimised positions and their energy.

        The optimisation stops when the predicted energy decrease is below `tolerance`, or after `max_steps`.
        """
        try:
            result = minimize_energy(
                lambda geometry: self.compute_energy_and_gradient(geometry.positions),
                InternalCoordinates(self.atomic_numbers, positions).evaluate_geometry(positions),
                tolerance=tolerance,
                max_steps=max_steps,
            )
        except np.linalg.LinAlgError:
            raise CalculationError("embedding", "the geometry became singular under GFN2-xTB") from None
        return result.geometry.positions, result.energy

    def _run_singlepoint(self, positions: np.ndarray) -> Result:
        positions = np.ascontiguousarray(positions, dtype=float)
        if self._last_result is not None:
            return self._converge_scf(positions)
        # A copy, because tblite updates the restart data in place.
        self._last_result = Result(
            _compute_initial_result(
                tuple(self.atomic_numbers.tolist()), self.charge, self._temperature_k, positions.tobytes()
            )
        )
        return self._last_result

    def _converge_scf(self, positions: np.ndarray) -> Result:
        # On failure, anneal: Fermi smearing at a higher temperature converges despite a small gap, and
        # provides the initial guess for the next temperature.
        for temperature_offsets_k in ([0.0], [5000.0, 1000.0, 0.0]):
            try:
                calculator = self._update_calculator(positions)
                for offset_k in temperature_offsets_k:
                    calculator.set("temperature", (self._temperature_k + offset_k) * _BOLTZMANN_EH_PER_K)
                    with use_optimized_blas():
                        self._last_result = calculator.singlepoint(self._last_result)
                assert self._last_result is not None
                return self._last_result
            except TBLiteRuntimeError as error:
                self._last_result = None
                reason = str(error)
        raise CalculationError("embedding", f"GFN2-xTB failed: {reason}")

    def _update_calculator(self, positions: np.ndarray) -> Calculator:
        if self._calculator is None:
            unpaired_count = int(self.atomic_numbers.sum() - self.charge) % 2
            self._calculator = Calculator(
                "GFN2-xTB", self.atomic_numbers, positions, self.charge, unpaired_count
            )
            self._calculator.set("verbosity", 0)
            self._calculator.set("accuracy", 0.3)
        self._calculator.update(positions)
        return self._calculator


@lru_cache(maxsize=_MAX_CACHED_RESULTS)
def _compute_initial_result(
    atomic_numbers: tuple[int, ...], charge: int, temperature_k: float, position_bytes: bytes
) -> Result:
    """Converge the SCF from tblite's default guess.

    The result depends only on the arguments, so a cache hit changes no step of a resumed optimisation.
    """
    calculator = XtbCalculator(np.array(atomic_numbers), charge, temperature_k)
    return calculator._converge_scf(np.frombuffer(position_bytes).reshape(-1, 3))
