"""SCF convergence of a PySCF mean field, with a fixed sequence of fallbacks that preserve the method."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyscf import scf

from qcflow.engines.base import compute_size_factor
from qcflow.errors import CalculationError

Orbitals = tuple[np.ndarray, np.ndarray]  # (mo_coeff, mo_occ), in PySCF's shapes

SCF_FALLBACKS = ("level-shift", "second-order", "fresh-guess")


@dataclass
class ScfIterate:
    """The orbitals of one SCF cycle, with the Fock matrix, energy and residual of their density."""

    orbitals: Orbitals
    fock: np.ndarray
    energy: float
    residual: float


def converge_scf(
    mf: Any, guess: Orbitals | None, tolerance: float, max_cycles: int
) -> tuple[ScfIterate, tuple[str, ...]]:
    """Return the converged iterate and the `SCF_FALLBACKS` applied. Raises CalculationError if all fail."""
    scf_iterate = iterate_scf(mf, guess, tolerance, max_cycles)
    applied_fallbacks: tuple[str, ...] = ()
    for fallback in SCF_FALLBACKS:
        if scf_iterate.residual < tolerance:
            break
        applied_fallbacks += (fallback,)
        if fallback == "level-shift":
            scf_iterate = iterate_scf(mf, guess, tolerance, max_cycles, level_shift=0.15)
        elif fallback == "second-order":
            scf_iterate = _run_second_order_scf(mf, scf_iterate.orbitals, tolerance, max_cycles)
        else:
            mf.init_guess = "huckel" if guess is None else "minao"
            scf_iterate = iterate_scf(mf, None, tolerance, max_cycles, level_shift=0.3)
    if not scf_iterate.residual < tolerance:
        raise CalculationError(
            "scf", f"the SCF did not converge in {max_cycles} cycles, nor with {', '.join(applied_fallbacks)}"
        )
    return scf_iterate, applied_fallbacks


def iterate_scf(
    mf: Any, guess: Orbitals | None, tolerance: float, max_cycles: int, level_shift: float = 0.0
) -> ScfIterate:
    """Run DIIS and return the last iterate, whether or not it is converged.

    The Fock matrix of an `mf` with `use_incremental_fock` is exact only at the reference density. DIIS
    therefore restarts from its last iterate until the incremental error is also within `tolerance`.
    """
    mf.conv_check = False
    mf.level_shift = level_shift
    mf.diis_space = 12
    remaining_cycles = max_cycles
    try:
        while True:
            with enable_incremental_fock(mf) as estimate_error:
                scf_iterate = _run_diis(mf, guess, tolerance, remaining_cycles, estimate_error)
            guess = scf_iterate.orbitals
            remaining_cycles -= mf.cycles
            if scf_iterate.residual < tolerance or remaining_cycles <= 0:
                return scf_iterate
    finally:
        # The hooks form a reference cycle with `mf`, which would retain its tensors until a full collection.
        for hook in ("check_convergence", "get_occ"):
            vars(mf).pop(hook, None)


def enable_incremental_fock(mf: Any) -> AbstractContextManager[Callable[[np.ndarray], float]]:
    """Return the context of `mf.use_incremental_fock`, or one that yields zero error if `mf` has none."""
    return mf.use_incremental_fock() if hasattr(mf, "use_incremental_fock") else nullcontext(lambda _: 0.0)


def _run_diis(
    mf: Any,
    guess: Orbitals | None,
    tolerance: float,
    max_cycles: int,
    estimate_error: Callable[[np.ndarray], float],
) -> ScfIterate:
    last_iterate: list[ScfIterate] = []

    def should_stop_diis(envs: dict[str, Any]) -> bool:
        scf_iterate = _build_iterate(mf, (envs["mo_coeff"], envs["mo_occ"]), envs["fock"], envs["e_tot"])
        incremental_error = estimate_error(envs["dm"]) / _compute_residual_scale(mf)
        last_iterate[:] = [
            replace(scf_iterate, residual=float(np.hypot(scf_iterate.residual, incremental_error)))
        ]
        return last_iterate[0].residual < tolerance or (
            incremental_error > 0.9 * tolerance and scf_iterate.residual < incremental_error
        )

    mf.check_convergence = should_stop_diis
    mf.max_cycle = max_cycles
    mf.mo_coeff = None
    # The density of a single determinant has a valid DIIS error vector, so DIIS starts at cycle 0.
    mf.diis_start_cycle = int(guess is None)
    mf.kernel(None if guess is None else mf.make_rdm1(*guess))
    return last_iterate[0]


def apply_mom(mf: Any, guess: Orbitals) -> Any:
    """Make an open-shell `mf` follow the occupations of `guess` by the maximum overlap method (MOM)."""
    return scf.addons.mom_occ(mf, *guess)


def _run_second_order_scf(mf: Any, guess: Orbitals, tolerance: float, max_cycles: int) -> ScfIterate:
    mf.check_convergence = None
    mf.level_shift = 0.0
    solver = mf.newton()
    # The orbital gradient determines convergence; the last digits of the energy are float32 noise.
    solver.conv_tol = 1e-5
    solver.conv_tol_grad = tolerance
    # A second-order step builds the Fock matrix or its response about six times.
    solver.max_cycle = max(max_cycles // 3, 1)
    solver.max_cycle_inner = min(solver.max_cycle_inner, max_cycles)
    solver.kernel(*guess)
    orbitals = (np.array(solver.mo_coeff), np.array(solver.mo_occ))
    dm = mf.make_rdm1(*orbitals)
    hcore = mf.get_hcore()
    veff = mf.get_veff(mf.mol, dm)
    return _build_iterate(mf, orbitals, hcore + veff, mf.energy_tot(dm, hcore, veff))


def _build_iterate(mf: Any, orbitals: Orbitals, fock: np.ndarray, energy: float) -> ScfIterate:
    residual = float(np.linalg.norm(mf.get_grad(*orbitals, fock)) / _compute_residual_scale(mf))
    return ScfIterate(orbitals, np.asarray(fock), float(energy), residual)


def _compute_residual_scale(mf: Any) -> float:
    """Return the divisor that scales residuals to 16 atoms, so that force errors do not depend on size."""
    return float(np.sqrt(compute_size_factor(mf.mol.natm)))
