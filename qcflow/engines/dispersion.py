"""The selection, energy and gradient of a method's dispersion correction. Atomic units throughout."""

import re
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qcflow.engines.functionals import get_component_names, get_xc_code, get_xc_signature
from qcflow.errors import InputError
from qcflow.recipe import Method


class DispersionCorrection(NamedTuple):
    """The form and parameters of a dispersion correction.

    `kind` is a value of `Method.dispersion`, "d2", or "chg" for D2 with Chai-Head-Gordon damping.
    """

    kind: str
    parameter_set: str = ""  # the method name in dftd3 or dftd4


# Functionals whose definition fixes the correction. The inner keys are the only valid values of
# method.dispersion.
_FIXED_CORRECTIONS = {
    "wb97x-d": {"none": DispersionCorrection("chg")},
    "wb97x-d3": dict.fromkeys(("none", "d3zero"), DispersionCorrection("d3zero", "wb97x")),
    "cf22d": dict.fromkeys(("none", "d3zero"), DispersionCorrection("d3zero", "cf22d")),
    # B97-D3 and B97-D4 are B97-D with its D2 term replaced.
    "b97-d": {"none": DispersionCorrection("d2")}
    | {kind: DispersionCorrection(kind, "b97d") for kind in ("d3bj", "d3zero", "d4")},
    # The libraries' "wb97x" sets were fitted to ωB97X-V and ωB97X-D3, which are other functionals.
    "wb97x": {"none": DispersionCorrection("none"), "d4": DispersionCorrection("d4", "wb97x-2008")},
}
# Matches the libxc components whose definition includes a dispersion term.
_FIXED_COMPONENT_PATTERN = re.compile(r"B97X?_D|CF22D")
# Names that denote the same functional in PySCF and in the dispersion libraries.
_SHARED_NAMES = """
    b1b95 b1lyp b1pw91 b3lyp b3p86 b3pw91 b97 b971 b972 b98 blyp bop bp86 bpbe camb3lyp camqtp01 hcth120
    hcth407 hse03 hse06 hse12 hse12s hsesol lcblyp lcwpbe m05 m052x m06 m062x m06hf m06l m11l mn12l mn12sx
    mn15 mn15l mpw1b95 mpw1kcis mpw1lyp mpw1pw mpwb1k mpwkcis1k n12 n12sx o3lyp olyp opbe pbe pbe0 pbe1kcis
    pbe38 pbesol pkzb pw6b95 pw91 pwb6k r2scan r2scan0 r2scan50 r2scanh revpbe revpbe0 revtpss revtpssh rpbe
    rscan scan sogga11x tpss tpss0 tpss1kcis tpssh wb97 x3lyp xlyp
"""
# Maps a functional's name to its parameter set.
_PARAMETER_SETS = {
    **{name: name for name in _SHARED_NAMES.split()},
    "bhandhlyp": "bhlyp",
    "lcwhpbe": "lcwhpbe",
    "hyb_gga_xc_mpw1lyp": "mpw1lyp",
    "hyb_mgga_xc_tpss0": "tpss0",
    # The VWN variants share one set.
    **dict.fromkeys(("b3lyp3", "b3lyp5", "hyb_gga_xc_b3lyp5"), "b3lyp"),
}
_MAX_D2_ATOMIC_NUMBER = 54
_B97D_SCALE = 1.25
_D2_STEEPNESS = 20.0
_CHG_STEEPNESS = 6.0


@cache
def get_dispersion_correction(method: Method) -> DispersionCorrection:
    """Return the correction of `method`. Raises InputError if its functional has no parameters for it."""
    if method.functional == Method().functional:  # resolved without importing PySCF
        return (
            DispersionCorrection("none")
            if method.dispersion == "none"
            else DispersionCorrection(method.dispersion, "b3lyp")
        )
    code = get_xc_code(method.functional)
    signature = get_xc_signature(code)
    if signature not in _index_corrections() and _FIXED_COMPONENT_PATTERN.search(
        " ".join(get_component_names(code))
    ):
        raise InputError(
            f"the functional '{method.functional}' modifies one that includes a dispersion term, "
            "and no parameters were fitted to the modified form"
        )
    corrections = _index_corrections().get(signature, {"none": DispersionCorrection("none")})
    correction = corrections.get(method.dispersion)
    if correction is None or not _has_parameters(correction):
        valid_kinds = [kind for kind, candidate in corrections.items() if _has_parameters(candidate)]
        raise InputError(
            f"{method.dispersion} has no parameters for '{method.functional}'; "
            f"set method.dispersion to {' or '.join(valid_kinds)}"
        )
    return correction


def get_dispersion_library(method: Method) -> str | None:
    """Return the package that supplies the correction or its coefficients, or None if there is none."""
    correction = get_dispersion_correction(method)
    if correction.kind == "none":
        return None
    return f"dft{correction.kind[:2]}" if correction.parameter_set else "ase"


def find_unparametrised_elements(method: Method, symbols: set[str]) -> list[str]:
    """Return the elements among `symbols` for which the correction has no coefficients."""
    if get_dispersion_correction(method).kind not in ("d2", "chg"):
        return []
    from ase.data import atomic_numbers

    return sorted(symbol for symbol in symbols if atomic_numbers[symbol] > _MAX_D2_ATOMIC_NUMBER)


def compute_dispersion(
    method: Method, atomic_numbers: np.ndarray, positions: np.ndarray, charge: int
) -> tuple[float, np.ndarray]:
    """Compute the correction's energy in Eh and its gradient of shape (natm, 3) in Eh/bohr."""
    correction = get_dispersion_correction(method)
    if correction.kind == "none":
        return 0.0, np.zeros_like(positions)
    if not correction.parameter_set:
        return _compute_d2(correction.kind, atomic_numbers, positions)
    from dftd3 import interface as d3
    from dftd4 import interface as d4

    positions = np.ascontiguousarray(positions)
    model: Any = (
        d4.DispersionModel(atomic_numbers, positions, charge)
        if correction.kind == "d4"
        else d3.DispersionModel(atomic_numbers, positions)
    )
    result = model.get_dispersion(_load_damping(correction), grad=True)
    return float(result["energy"]), result["gradient"]


@cache
def _index_corrections() -> dict[tuple, dict[str, DispersionCorrection]]:
    """Return the corrections, keyed by XC signature and then by the value of `method.dispersion`."""
    corrections_by_name = {
        name: {"none": DispersionCorrection("none")}
        | {kind: DispersionCorrection(kind, parameter_set) for kind in ("d3bj", "d3zero", "d4")}
        for name, parameter_set in _PARAMETER_SETS.items()
    }
    corrections_by_signature = {}
    for name, corrections in (corrections_by_name | _FIXED_CORRECTIONS).items():
        with suppress(InputError):  # an older libxc lacks some of the functionals
            corrections_by_signature[get_xc_signature(get_xc_code(name))] = corrections
    return corrections_by_signature


def _has_parameters(correction: DispersionCorrection) -> bool:
    try:
        return not correction.parameter_set or _load_damping(correction) is not None
    except RuntimeError:
        return False


def _load_damping(correction: DispersionCorrection) -> Any:
    from dftd3 import interface as d3
    from dftd4 import interface as d4

    damping_classes = {"d3bj": d3.RationalDampingParam, "d3zero": d3.ZeroDampingParam, "d4": d4.DampingParam}
    return damping_classes[correction.kind](method=correction.parameter_set)


def _compute_d2(kind: str, atomic_numbers: np.ndarray, positions: np.ndarray) -> tuple[float, np.ndarray]:
    """Compute the pair sum -C6 f(r) / r^6 with Grimme's 2006 coefficients, which dftd3 does not provide."""
    from ase import units
    from ase.calculators.vdwcorrection import vdWDB_Grimme06jcc
    from ase.data import chemical_symbols

    table_keys = [
        "Y-Cd" if 39 <= atomic_number <= 48 else chemical_symbols[atomic_number]
        for atomic_number in atomic_numbers
    ]
    c6, radii = np.array([vdWDB_Grimme06jcc[key] for key in table_keys]).T
    c6 = c6 * units.J / units.mol / units.Hartree * (units.nm / units.Bohr) ** 6
    displacements = positions[:, None] - positions
    distances = np.linalg.norm(displacements, axis=2) + np.eye(len(atomic_numbers))
    ratios = distances * units.Bohr / (radii[:, None] + radii)
    # `log_derivatives` is d ln(damping) / d ln(distance).
    if kind == "chg":
        damping = 1 / (1 + _CHG_STEEPNESS / ratios**12)
        scale = 1.0
        log_derivatives = 12 * (1 - damping)
    else:
        damping = 1 / (1 + np.exp(-_D2_STEEPNESS * (ratios - 1)))
        scale = _B97D_SCALE
        log_derivatives = _D2_STEEPNESS * ratios * (1 - damping)
    pair_energies = -scale * np.sqrt(np.outer(c6, c6)) * damping / distances**6
    np.fill_diagonal(pair_energies, 0)
    return float(pair_energies.sum() / 2), np.einsum(
        "ij,ijk->ik", pair_energies * (log_derivatives - 6) / distances**2, displacements
    )
