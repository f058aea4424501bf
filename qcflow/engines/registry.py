"""The engine registry, and the selection of an engine for a molecule.

The controller imports this module to validate a recipe and estimate its cost, so PySCF, Numba and CuPy are
imported on demand.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from qcflow.engines.base import Engine
from qcflow.engines.functionals import get_xc_code
from qcflow.engines.method import build_template_mol, has_diffuse_functions, resolve_method
from qcflow.errors import CalculationError, InputError
from qcflow.recipe import Limits, Method, Recipe
from qcflow.resources import Device, Resources
from qcflow.utils.plugins import track_plugin

EngineFactory = Callable[[np.ndarray, Method, Resources, Limits], Engine]

_PYSCF_RELATIVE_COST = 15.0
_RANGE_SEPARATED_RELATIVE_COST = 1.5


@dataclass(frozen=True)
class EngineSpec:
    """An entry of the engine registry.

    Parameters
    ----------
    name : str
        The value of `Method.engine` that selects this entry: lower-case letters, digits, "-", "_" and ".".
    factories : mapping of {"cpu", "gpu"} to callable
        For each supported device, an `Engine` subclass or a function with the same parameters.
    estimate_relative_cost : callable
        Takes a `Method` and returns the run time relative to the tuned engine's in the same basis set.
        It runs in the controller, for scheduling and time estimates.
    supports_molecule : callable, optional
        Takes the `Method`, the atomic numbers of shape (natm,), and either None or the starting positions
        of shape (natm, 3) in bohr. Returns whether the engine covers that calculation. By default it
        covers every calculation.
    fallback : str, optional
        The name of a registered entry for the calculations that this one does not cover.
    """

    name: str
    factories: Mapping[Device, EngineFactory]
    estimate_relative_cost: Callable[[Method], float]
    supports_molecule: Callable[[Method, np.ndarray, np.ndarray | None], bool] | None = None
    fallback: str | None = None


_engine_specs: dict[str, EngineSpec] = {}


def register_engine(spec: EngineSpec) -> None:
    """Make an engine selectable as `Method(engine=spec.name)`.

    Call this at the top level of the module that defines the factories: workers import that module.

    Parameters
    ----------
    spec : EngineSpec
        The new entry.

    Raises
    ------
    ValueError
        If the name is malformed or registered already, the fallback is not registered, or the factories
        are missing or defined in `__main__`.
    """
    if not re.fullmatch(r"[a-z0-9_.-]+", spec.name):
        raise ValueError(f"engine name '{spec.name}' must be lower-case letters, digits, '-', '_' and '.'")
    if spec.name in _engine_specs:
        raise ValueError(f"engine '{spec.name}' is already registered")
    if spec.fallback is not None and spec.fallback not in _engine_specs:
        raise ValueError(f"fallback '{spec.fallback}' of engine '{spec.name}' is not registered")
    if not spec.factories:
        raise ValueError(f"engine '{spec.name}' has no factories; give one for 'cpu' or 'gpu'")
    for factory in spec.factories.values():
        track_plugin(factory)
    _engine_specs[spec.name] = spec


def get_engine_spec(name: str) -> EngineSpec:
    """Return the entry registered as `name`. Raises InputError if there is none."""
    if name not in _engine_specs:
        raise InputError(
            f"method.engine '{name}' is not one of: {', '.join(_engine_specs)}; "
            "if a plugin provides it, import the plugin's module first"
        )
    return _engine_specs[name]


def check_engine(method: Method) -> None:
    """Raise InputError unless `method.engine` is registered. Reading stored results needs no engine."""
    get_engine_spec(method.engine)


def resolve_engine(
    method: Method, elements: np.ndarray, device: Device, positions: np.ndarray | None = None
) -> EngineFactory:
    """Select the engine for one molecule: `method.engine`, or the first fallback that covers it.

    Parameters
    ----------
    method : Method
        The level of theory, with the functional as PySCF's code.
    elements : ndarray of int, shape (natm,)
        The atomic number of each atom.
    device : {"cpu", "gpu"}
        The worker's device.
    positions : ndarray, shape (natm, 3), optional
        The starting geometry in bohr, at which the basis may be too ill-conditioned for an engine.

    Returns
    -------
    callable
        The selected entry's factory for `device`.

    Raises
    ------
    InputError
        If `method.engine` is not registered, or the selected entry does not run on `device`.
    CalculationError
        With the cause "scf", if neither the entry nor a fallback covers the molecule.
    """
    spec = get_engine_spec(method.engine)
    while spec.supports_molecule and not spec.supports_molecule(method, elements, positions):
        if spec.fallback is None:
            raise CalculationError(
                "scf",
                f"engine '{spec.name}' does not cover this molecule at {method.functional}/{method.basis}",
            )
        spec = get_engine_spec(spec.fallback)
    if device not in spec.factories:
        raise InputError(
            f"engine '{spec.name}' does not run on device '{device}'; "
            f"set device to {' or '.join(spec.factories)}"
        )
    return spec.factories[device]


def make_engine(
    atomic_numbers: np.ndarray, recipe: Recipe, resources: Resources, positions: np.ndarray | None = None
) -> Engine:
    """Instantiate the engine that `resolve_engine` selects. `positions` is the starting geometry, in bohr."""
    method = resolve_method(recipe.method)
    factory = resolve_engine(method, atomic_numbers, resources.device, positions)
    return factory(atomic_numbers, method, resources, recipe.limits)


def _create_tuned_engine(
    atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
) -> Engine:
    from qcflow.engines.tuned.engine import TunedEngine

    return TunedEngine(atomic_numbers, method, resources, limits)


def _create_pyscf_engine(
    atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
) -> Engine:
    from qcflow.engines.pyscf_engine import PyscfEngine

    return PyscfEngine(atomic_numbers, method, resources, limits)


def _make_gpu_factory(*, use_tuned_numerics: bool) -> EngineFactory:
    def create_gpu_engine(
        atomic_numbers: np.ndarray, method: Method, resources: Resources, limits: Limits
    ) -> Engine:
        from qcflow.engines.gpu4pyscf_engine import Gpu4PyscfEngine

        return Gpu4PyscfEngine(
            atomic_numbers, method, resources, limits, use_tuned_numerics=use_tuned_numerics
        )

    return create_gpu_engine


def _is_covered_by_tuned(method: Method, atomic_numbers: np.ndarray, positions: np.ndarray | None) -> bool:
    from qcflow.engines.tuned.coverage import is_well_conditioned, supports_method

    mol = build_template_mol(atomic_numbers, method.basis)
    if not supports_method(mol, method.functional):
        return False
    return positions is None or is_well_conditioned(mol.set_geom_(np.asarray(positions, dtype=float)))


def _estimate_tuned_cost(method: Method) -> float:
    # A diffuse basis is nearly linearly dependent on a conjugated molecule, so the fallback engine runs.
    if has_diffuse_functions(method.basis):
        return _PYSCF_RELATIVE_COST
    return _estimate_functional_cost(method.functional)


@cache
def _estimate_functional_cost(functional: str) -> float:
    if functional == Method().functional:
        return 1.0
    from qcflow.engines.tuned.coverage import supports_functional
    from qcflow.engines.tuned.exchange import get_exact_exchange

    xc_code = get_xc_code(functional)
    if not supports_functional(xc_code):
        return _PYSCF_RELATIVE_COST
    return _RANGE_SEPARATED_RELATIVE_COST if get_exact_exchange(xc_code).operator.omega else 1.0


register_engine(
    EngineSpec(
        name="pyscf",
        factories={"cpu": _create_pyscf_engine, "gpu": _make_gpu_factory(use_tuned_numerics=False)},
        estimate_relative_cost=lambda method: _PYSCF_RELATIVE_COST,
    )
)
register_engine(
    EngineSpec(
        name="tuned",
        factories={"cpu": _create_tuned_engine, "gpu": _make_gpu_factory(use_tuned_numerics=True)},
        estimate_relative_cost=_estimate_tuned_cost,
        supports_molecule=_is_covered_by_tuned,
        fallback="pyscf",
    )
)
