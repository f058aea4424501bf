"""A recipe's method: its validation, its supported elements, and its basis set and ECPs.

An ECP is an effective core potential. PySCF is imported on demand. It is not imported to validate the default
method on common elements, or to estimate its cost.
"""

import re
import warnings
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from qcflow.engines.dispersion import find_unparametrised_elements, get_dispersion_correction
from qcflow.engines.functionals import get_xc_code, get_xc_signature
from qcflow.errors import InputError
from qcflow.recipe import Method

if TYPE_CHECKING:
    from pyscf import gto

MAX_XTB_ATOMIC_NUMBER = 86
# Listed here to avoid importing PySCF, which would delay the start of most runs.
COMMON_ELEMENTS_BY_BASIS = {"3-21g*": {"H", "B", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Se", "Br"}}

# Patterns match the output of `_normalise_basis_name`.
_UNSUPPORTED_FAMILIES = {
    r"gth": "requires GTH pseudopotentials, which qcflow does not apply",
    r"dk[h3]?2?$|x2c|zora|^dyall|^faegre|^ano$|^anorcc": (
        "requires a relativistic Hamiltonian, which qcflow does not apply"
    ),
    r"fit$|ri$|^weigend|^ahlrichs$|^demon$|^sap": "is an auxiliary basis set, not an orbital basis set",
}
# PySCF stores the ECPs of these families under another name.
_ECP_NAMES = {
    r"ccecp(aug)?ccpv.z": "ccecp",
    r"bfdv.z": "bfd",
    r"def2mtzvpp?": "def2-svp",
    r"qavgvszps": "ecp-q-vszp",
}
# A fraction of the exact 1s energy of the bare nucleus. From lithium on, all-electron sets reach 0.98 or more
# (STO-3G included), and valence-only sets at most 0.89.
_MIN_CORE_ENERGY_FRACTION = 0.95
_MAX_DIFFUSE_EXPONENT = 0.08  # carbon's smallest is 0.13 in def2-SVP, and 0.044 in 6-31+G*


def check_method(method: Method) -> None:
    """Raise InputError unless every term of the functional, correction and basis set can be applied."""
    get_dispersion_correction(method)
    check_basis(method.basis)


def find_element_problem(symbols: Iterable[str], method: Method) -> str | None:
    """Return why `method` cannot treat `symbols`, as a phrase to follow "the molecule", or None."""
    elements = set(symbols)
    if missing_symbols := find_unsupported_elements(elements, method.basis):
        return (
            f"has {', '.join(missing_symbols)}, which the basis set {method.basis}, "
            "its core potentials or GFN2-xTB do not cover"
        )
    if missing_symbols := find_unparametrised_elements(method, elements):
        return (
            f"has {', '.join(missing_symbols)}, "
            f"which the dispersion term of {method.functional} does not cover"
        )
    return None


def resolve_method(method: Method) -> Method:
    """Return `method` with the functional as PySCF's code, the form that every engine receives."""
    return method.model_copy(update={"functional": get_xc_code(method.functional)})


def describe_method(method: Method, symbols: Iterable[str]) -> dict[str, str]:
    """Return the settings that `method` applies to these elements, for a record's provenance."""
    correction = get_dispersion_correction(method)
    ecps = _get_core_potentials(method.basis, symbols)
    details = {
        "dispersion": correction.kind,
        "dispersion_parameters": correction.parameter_set,
        "core_potentials": " ".join(sorted(ecps)),
        "functions": "spherical",
    }
    resolved_fields = resolve_method(method).model_dump(exclude={"engine"})
    return resolved_fields | {key: value for key, value in details.items() if value}


def build_template_mol(atomic_numbers: np.ndarray, basis: str) -> "gto.Mole":
    """Build a `Mole` with placeholder coordinates, spherical AOs and the ECPs of `basis`."""
    from pyscf import gto
    from pyscf.data.elements import ELEMENTS

    symbols = [ELEMENTS[atomic_number] for atomic_number in atomic_numbers]
    atoms = [(symbol, (0, 0, 3 * index)) for index, symbol in enumerate(symbols)]
    ecps = _get_core_potentials(basis, symbols)
    return gto.M(atom=atoms, unit="bohr", basis=basis, ecp=ecps, cart=False, spin=None, verbose=0)


def is_method_revised(method: Method, symbols: Iterable[str]) -> bool:
    """Return whether `method` gave other results in release 0.3.0 or earlier, or is now rejected.

    Those releases passed the names to PySCF, dftd3 and dftd4 unchanged.
    """
    return _is_method_revised(method, frozenset(symbols))


@cache
def _is_method_revised(method: Method, symbols: frozenset[str]) -> bool:
    default_method = Method()
    try:
        correction = get_dispersion_correction(method)
        if find_element_problem(symbols, method):
            return True
    except InputError:
        return True
    if correction.kind != method.dispersion or correction.parameter_set == "wb97x-2008":
        return True
    if method.functional != default_method.functional:
        try:
            if get_xc_signature(method.functional) != get_xc_signature(get_xc_code(method.functional)):
                return True
        except (KeyError, ValueError, NotImplementedError):
            return False  # those releases rejected the name, so no such record exists
    return method.basis != default_method.basis and any(
        get_core_potential(method.basis, symbol) != load_core_potential(method.basis, symbol)
        for symbol in symbols
    )


def check_basis(basis: str) -> None:
    """Raise InputError unless `basis` is an orbital basis set that qcflow can apply to carbon."""
    for pattern, reason in _UNSUPPORTED_FAMILIES.items():
        if re.search(pattern, _normalise_basis_name(basis)):
            raise InputError(f"the basis set '{basis}' {reason}; set method.basis to def2-svp, for example")
    # A basis without carbon is reported as a mistyped name, instead of rejecting every molecule.
    if not _is_element_supported("C", basis):
        raise InputError(
            f"PySCF does not know the basis set '{basis}', or has no usable form of it for carbon; "
            "set method.basis in the recipe to a name such as 3-21g*, 6-31g* or def2-svp"
        )


def find_unsupported_elements(symbols: Iterable[str], basis: str) -> list[str]:
    """Return the distinct elements among `symbols` that GFN2-xTB, the basis set or its ECP lacks."""
    check_basis(basis)
    return sorted(symbol for symbol in set(symbols) if not _is_element_supported(symbol, basis))


def get_core_potential(basis: str, symbol: str) -> list:
    """Return the ECP that `basis` requires, in PySCF's format; empty if PySCF has none for `symbol`."""
    name = _normalise_basis_name(basis)
    ecp_names = (ecp_name for pattern, ecp_name in _ECP_NAMES.items() if re.fullmatch(pattern, name))
    return load_core_potential(next(ecp_names, basis.partition("@")[0]), symbol)


def load_core_potential(name: str, symbol: str) -> list:
    """Load the ECP that PySCF stores under `name`; empty if there is none."""
    from pyscf import gto

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a failed lookup warns to install another package
        try:
            return gto.basis.load_ecp(name, symbol)
        except (RuntimeError, OSError, TypeError):
            return []


@cache
def has_diffuse_functions(basis: str) -> bool:
    """Return whether `basis` has diffuse functions on carbon."""
    if basis == Method().basis:
        return False
    from pyscf import gto

    carbon = gto.M(atom="C", basis=basis, verbose=0)
    return bool(min(exponents.min() for exponents in carbon.bas_exps()) < _MAX_DIFFUSE_EXPONENT)


@cache
def get_relative_basis_size(basis: str) -> float:
    """Return the number of AOs on a CH group in `basis`, divided by that in the default basis."""
    if basis == Method().basis:
        return 1.0
    return _count_ch_functions(basis) / _count_ch_functions(Method().basis)


def _count_ch_functions(basis: str) -> int:
    from pyscf import gto

    return gto.M(atom="C 0 0 0; H 0 0 1", basis=basis, spin=1, verbose=0).nao


def _get_core_potentials(basis: str, symbols: Iterable[str]) -> dict[str, list]:
    return {symbol: ecp for symbol in set(symbols) if (ecp := get_core_potential(basis, symbol))}


def _normalise_basis_name(basis: str) -> str:
    """Return PySCF's key for `basis`, without a truncation suffix such as `@3s2p`."""
    return re.sub(r"[-_ ]|@.*", "", basis.lower())


@cache
def _is_element_supported(symbol: str, basis: str) -> bool:
    if symbol in COMMON_ELEMENTS_BY_BASIS.get(basis, ()):
        return True
    from pyscf import gto
    from pyscf.data.elements import ELEMENTS

    if symbol not in ELEMENTS[1 : MAX_XTB_ATOMIC_NUMBER + 1]:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a failed lookup warns to install another package
        try:
            shells = gto.basis.load(basis, symbol)
        # The exception type depends on the stage at which PySCF's parser fails.
        except (RuntimeError, LookupError, ValueError, OSError, AssertionError):
            return False
    if not shells:
        return False
    if ecp := get_core_potential(basis, symbol):
        # An odd core, as in a 4f-in-core ECP, would change the spin of the remaining electrons.
        return ecp[0] % 2 == 0
    return _is_all_electron_basis(symbol, shells)


def _is_all_electron_basis(symbol: str, shells: list) -> bool:
    """Return whether `shells` have a function per occupied orbital, and are tight enough for the 1s."""
    from pyscf import gto
    from pyscf.data.elements import CONFIGURATION
    from pyscf.lib import safe_eigh

    atomic_number = gto.charge(symbol)
    if atomic_number <= 2:
        return True
    for angular_momentum, electron_count in enumerate(CONFIGURATION[atomic_number]):
        contraction_count = sum(len(shell[-1]) - 1 for shell in shells if shell[0] == angular_momentum)
        if 2 * (2 * angular_momentum + 1) * contraction_count < electron_count:
            return False
    s_shells = [shell for shell in shells if shell[0] == 0]
    atom = gto.M(atom=[(symbol, (0, 0, 0))], basis={symbol: s_shells}, spin=None, verbose=0)
    hamiltonian = atom.intor("int1e_kin") + atom.intor("int1e_nuc")
    core_energy = safe_eigh(hamiltonian, atom.intor("int1e_ovlp"), lindep=1e-9)[0][0]
    return bool(core_energy < -_MIN_CORE_ENERGY_FRACTION * atomic_number**2 / 2)
