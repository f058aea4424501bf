"""`python -m qcflow.engines.gpu_check` fails unless the GPU reproduces the CPU's results for water."""

import numpy as np

from qcflow.engines.registry import make_engine
from qcflow.recipe import Method, Recipe, Spectrum
from qcflow.resources import Device, Resources

# Avoids the tuned engine, whose Numba kernels would have to be compiled first.
_RECIPE = Recipe(method=Method(engine="pyscf"))
_ATOMIC_NUMBERS = np.array([8, 1, 1])
_POSITIONS_BOHR = np.array([[0.0, 0.0, 0.0], [1.8, 0.1, 0.2], [-0.5, 1.9, 0.0]])
_TOLERANCES = {"energy in Eh": 1e-5, "gradient in Eh/bohr": 1e-4, "excitation in eV": 2e-3}


def _compute_test_values(device: Device) -> list[np.ndarray]:
    engine = make_engine(_ATOMIC_NUMBERS, _RECIPE, Resources(device=device))
    neutral = engine.run_scf(_POSITIONS_BOHR)
    cation = engine.run_scf(_POSITIONS_BOHR, 1, guess=neutral.make_ion_guess(1, neutral.homo_index))
    excitations = engine.compute_excitations(neutral, Spectrum(tda=True)).energies_ev[:1]
    return [np.array([neutral.energy, cation.energy]), engine.compute_gradient(cation), np.array(excitations)]


def main() -> None:
    for (quantity, tolerance), gpu_values, cpu_values in zip(
        _TOLERANCES.items(), _compute_test_values("gpu"), _compute_test_values("cpu"), strict=True
    ):
        if not (difference := np.abs(gpu_values - cpu_values).max()) < tolerance:
            raise SystemExit(f"the GPU's {quantity} differs from the CPU's by {difference:.1e}")


if __name__ == "__main__":
    main()
