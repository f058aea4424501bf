"""Linear calibration of descriptors to a model's level of theory, on molecules computed at both levels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas

from qcflow.ml.data.protocols import UNSTATED_LEVEL, LabelProtocol
from qcflow.ml.pairs.columns import get_descriptor_quantity, get_descriptor_side
from qcflow.ml.pairs.devices import Devices
from qcflow.ml.pairs.molecules import ComputedMolecules

MIN_SHARED_MOLECULE_COUNT = 5
# Below this, a linear fit explains less than half of the variance and mostly returns the mean.
_MIN_CORRELATION = 0.7


@dataclass(frozen=True)
class LevelConversion:
    """A linear map from one method's values to another's. With a `failure_reason` it is the identity."""

    descriptor: str
    source_method: str
    target_method: str
    failure_reason: str = ""
    slope: float = 1.0
    offset: float = 0.0
    molecule_count: int = 0
    rmse: float = np.nan  # leave-one-out

    def __str__(self) -> str:
        methods = f"{self.descriptor}, from '{self.source_method}' to '{self.target_method}'"
        equation = f"{self.slope:.3f} x {self.offset:+.3f}"
        fit_summary = f"{equation}, from {self.molecule_count} molecules (RMSE {self.rmse:.2g})"
        return f"{methods}: {self.failure_reason or fit_summary}"


def calibrate_descriptors(
    devices: Devices, molecules: ComputedMolecules, references: Sequence[ComputedMolecules]
) -> tuple[pandas.DataFrame, list[LevelConversion]]:
    """Return the converted values, and a conversion for each descriptor not comparable with `devices`."""
    values = molecules.values.copy()
    conversions = []
    for name, source_method in molecules.methods.items():
        if name in devices.methods and not _is_comparable(name, molecules, devices):
            tables = [
                molecules,
                *(reference for reference in references if _is_comparable(name, molecules, reference)),
            ]
            methods = [source_method, devices.methods[name]]
            if source_method == devices.methods[name] and devices.protocol and devices.protocol.recipe_name:
                methods = [_describe_recipe(molecules.protocol), _describe_recipe(devices.protocol)]
            conversion = _fit_conversion(
                name, methods[0], methods[1], _collect_shared_values(devices, name, tables)
            )
            values[name] = conversion.slope * values[name] + conversion.offset
            conversions.append(conversion)
    return values, conversions


def _is_comparable(descriptor: str, first: ComputedMolecules, second: ComputedMolecules | Devices) -> bool:
    method = first.methods[descriptor]
    if method != second.methods[descriptor] or method.startswith(UNSTATED_LEVEL):
        return False
    return (
        get_descriptor_quantity(descriptor) == "logp"
        or not second.protocol
        or first.protocol.matches_recipe(second.protocol)
    )


def _describe_recipe(protocol: LabelProtocol) -> str:
    return ", ".join(filter(None, [f"recipe {protocol.recipe_name}", protocol.settings]))


def _collect_shared_values(
    devices: Devices, descriptor: str, tables: Sequence[ComputedMolecules]
) -> np.ndarray:
    """Return the values in `tables` and in `devices` of the molecules in both, shape (2, n_molecules).

    In `devices`, a molecule may be a donor or an acceptor.
    """
    source_values = pandas.concat(table.values[descriptor].set_axis(table.smiles) for table in tables)
    device_values = pandas.concat(
        devices.rows.set_index(f"{get_descriptor_side(name)}_smiles")[name]
        for name, method in devices.methods.items()
        if get_descriptor_side(name)
        and get_descriptor_quantity(name) == get_descriptor_quantity(descriptor)
        and method == devices.methods[descriptor]
    )
    means = [values.groupby(level=0).mean() for values in (source_values, device_values)]
    return pandas.concat(means, axis=1).drop("", errors="ignore").dropna().to_numpy(float).T


def _fit_conversion(
    descriptor: str, source_method: str, target_method: str, shared_values: np.ndarray
) -> LevelConversion:
    x, y = shared_values
    if len(x) < MIN_SHARED_MOLECULE_COUNT:
        return LevelConversion(
            descriptor,
            source_method,
            target_method,
            f"{len(x)} of the {MIN_SHARED_MOLECULE_COUNT} molecules needed are shared",
        )
    # With only two distinct values, a single molecule could determine the slope.
    if min(len(set(x)), len(set(y))) < 3:
        return LevelConversion(
            descriptor,
            source_method,
            target_method,
            f"fewer than 3 distinct values among the {len(x)} shared molecules",
        )
    if (r := np.corrcoef(x, y)[0, 1]) < _MIN_CORRELATION:
        return LevelConversion(
            descriptor,
            source_method,
            target_method,
            f"the methods disagree on {len(x)} shared molecules (r = {r:.2f})",
        )
    slope, offset = np.polyfit(x, y, 1)
    leverage = (1 + (x - x.mean()) ** 2 / x.var()) / len(x)
    errors = (slope * x + offset - y) / (1 - leverage)
    return LevelConversion(
        descriptor, source_method, target_method, "", slope, offset, len(x), float(np.mean(errors**2) ** 0.5)
    )
