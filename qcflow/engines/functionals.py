"""The mapping from a functional's name in the literature to its PySCF code. PySCF is imported on demand."""

import re
from functools import cache

from qcflow.errors import InputError
from qcflow.recipe import Method

# Keyed by normalised name: names that PySCF lacks, parses as another functional, or lets a user redefine.
_XC_CODES = {
    "lcwhpbe": "hyb_gga_xc_lc_wpbe_whs",
    "mpw1pw91": "hyb_gga_xc_mpw1pw",
    "b98": "hyb_gga_xc_sb98_2c",  # libxc's B98 is a meta-GGA of the same year
    "b3lyp": "b3lypg",
    "b3p86": "b3p86g",
    "x3lyp": "x3lypg",
    # Under its short name PySCF would add the dispersion term a second time.
    "cf22d": "hyb_mgga_x_cf22d,mgga_c_cf22d",
}
_COMPOSITE_REASON = (
    "is a composite method, whose basis-set and gCP or short-range corrections qcflow does not apply"
)
# Rejection reasons for published methods that libxc does not list. Patterns match the normalised name.
_UNSUPPORTED_NAMES = {
    r"3c$": _COMPOSITE_REASON,
    r"plyp|^(rev)?d[so]d|^xyg|dh$|^pbe02$|^wb97[xm]2$|^pwpb95|mp2": (
        "is a double hybrid, whose MP2 term qcflow does not compute"
    ),
    r"^w?b97[xm](d3bj|d4)|^wb97md3": (
        "replaces the VV10 term of a -V functional, which qcflow cannot disable; "
        "use the -V functional, or wb97x-d3"
    ),
    r".d([234](bj|zero|0|m|bjm|op)?(atm|2b)?)?$": (
        "names a dispersion correction; give the functional alone, and the correction as method.dispersion"
    ),
}
# Rejection reasons whose patterns match the libxc name of any component.
_UNSUPPORTED_COMPONENTS = {
    r"_3C$": _COMPOSITE_REASON,
    r"RVV10": "includes rVV10 non-local correlation, which PySCF would replace with VV10",
    r"VDW": "includes vdW-DF non-local correlation, which PySCF does not compute",
    r"_COACH$|_S12[GH]$|SSB_D$|_WR2SCAN$|_O(PBE|PWLYP|BLYP|TPSS)_D$": (
        "includes a dispersion term that qcflow does not compute"
    ),
    r"_K_|_[12]D(_|$)": "is a kinetic-energy or low-dimensional functional",
    r"_X_(LBM?|BJ06|TB09|RPP09)$|_TIH$": "is a model potential, which has no energy",
    r"_(CAMY|LCY)_": "uses Yukawa range separation, which PySCF does not compute",
}
_MIN_LOCALIZING_EXCHANGE = 0.4


def normalise_functional_name(name: str) -> str:
    """Return `name` in lower case, without the punctuation in which its spellings differ."""
    return re.sub(r"[-_() ]", "", name.lower())


@cache
def get_xc_code(functional: str) -> str:
    """Return PySCF's code for `functional`, without dispersion.

    Raises InputError if the functional is unknown, or if one of its terms cannot be computed.
    """
    if functional == Method().functional:
        return functional
    name = normalise_functional_name(functional)
    # In a name a hyphen is punctuation. PySCF would read PBE0-2 as PBE0 minus libxc's functional 2.
    is_formula = re.search(r"[,*+]|^\d+$", functional) and not re.search(r"-d[34]|3c$", functional)
    code = functional if is_formula else _XC_CODES.get(name) or _index_xc_codes().get(name)
    reason = _find_rejection_reason(name, _UNSUPPORTED_NAMES) if code is None else _find_missing_term(code)
    if reason:
        raise InputError(f"the functional '{functional}' {reason}")
    if code is None or not _is_valid_code(code):
        raise InputError(f"PySCF has no functional '{functional}'; try b3lyp, pbe0, cam-b3lyp or wb97x-d")
    return code


def get_xc_signature(code: str) -> tuple:
    """Return the exact exchange and the weighted libxc components of `code`, which its aliases share."""
    from pyscf.dft import libxc

    exchange, components = libxc.parse_xc(code)
    return tuple(exchange), tuple(sorted(components))


def has_high_exact_exchange(code: str) -> bool:
    """Return whether short- or long-range exact exchange can localise a charge on one of two π systems."""
    from pyscf.dft import libxc

    return bool(max(libxc.hybrid_coeff(code), libxc.rsh_coeff(code)[1]) >= _MIN_LOCALIZING_EXCHANGE)


def get_component_names(code: str) -> list[str]:
    """Return libxc's names of the components of `code`."""
    return [_index_libxc_names()[libxc_id] for libxc_id, _ in get_xc_signature(code)[1]]


@cache
def _index_xc_codes() -> dict[str, str]:
    """Return PySCF's codes by normalised name. A later entry overrides an earlier one, as in PySCF."""
    from pyscf.dft import libxc

    full_names = libxc.available_libxc_functionals()
    codes = {name.partition("_XC_")[2]: name for name in full_names if "_XC_" in name}
    codes |= {name: name for name in (*libxc.XC_CODES, *full_names, *libxc.XC_ALIAS)}
    return {normalise_functional_name(name): code.lower() for name, code in codes.items()}


def _is_valid_code(code: str) -> bool:
    from pyscf.dft import libxc

    try:
        libxc.rsh_coeff(code)
        return libxc.xc_type(code) in ("LDA", "GGA", "MGGA")
    # The exception type depends on the stage at which PySCF's parser fails.
    except (LookupError, ValueError, RuntimeError, AssertionError, AttributeError):
        return False


def _find_missing_term(code: str) -> str | None:
    from pyscf.dft import libxc

    if not _is_valid_code(code):
        return None
    component_names = get_component_names(code)
    for name in component_names:
        if reason := _find_rejection_reason(name, _UNSUPPORTED_COMPONENTS):
            return reason
    if libxc.needs_laplacian(code):
        return "depends on the density's Laplacian, which PySCF does not compute"
    component_kinds = "".join(re.findall(r"(?:LDA|GGA)_(XC|X|C)(?:_|\b)", " ".join(component_names)))
    if "C" not in component_kinds or not ("X" in component_kinds or any(get_xc_signature(code)[0])):
        return "is only an exchange or only a correlation functional; name both, as in svwn, blyp or b88,p86"
    return None


@cache
def _index_libxc_names() -> dict[int, str]:
    from pyscf.dft import libxc

    return {int(libxc_id): name for name, libxc_id in libxc.available_libxc_functionals().items()}


def _find_rejection_reason(name: str, reasons: dict[str, str]) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, name)), None)
