"""Intermediate results as named arrays, all of which are saved after each DFT calculation."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from qcflow.engines.scf_result import ScfResult
from qcflow.geometry.symmetry import MirrorPlane

NamedArrays = dict[str, np.ndarray]


class Checkpoint:
    """A view of the checkpoint entries whose names start with one prefix.

    ``name in checkpoint`` tests for an entry, and ``checkpoint[name]`` returns its array.

    Parameters
    ----------
    arrays : dict of str to ndarray, optional
        The entries of all sections by full name. It is modified in place.
    save_arrays : callable, optional
        ``(arrays) -> None``, called after each write. By default the entries are only kept in memory.
    prefix : str
        The section's name followed by "."; empty for the root.
    """

    def __init__(
        self,
        arrays: NamedArrays | None = None,
        save_arrays: Callable[[NamedArrays], None] | None = None,
        prefix: str = "",
    ) -> None:
        self._arrays = {} if arrays is None else arrays
        self._save_arrays = save_arrays
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[self._prefix + name]

    def get_section(self, name: str) -> "Checkpoint":
        """Return a view of a nested section.

        Parameters
        ----------
        name : str
            The section's name, relative to this section.

        Returns
        -------
        Checkpoint
            A view that shares its storage with this one.
        """
        return Checkpoint(self._arrays, self._save_arrays, f"{self._prefix}{name}.")

    def write_entries(self, scf_result: ScfResult | None = None, **entries: Any) -> None:
        """Add or replace entries of this section, and save the whole checkpoint.

        Parameters
        ----------
        scf_result : ScfResult, optional
            The result that `load_scf_result` will return. A section holds at most one.
        **entries : array_like
            Values by entry name, each stored as an array.
        """
        if scf_result is not None:
            entries |= {
                f"scf_result.{field.name}": getattr(scf_result, field.name) for field in fields(scf_result)
            }
            entries["scf_result.mirror"] = scf_result.mirror.permutation if scf_result.mirror else ()
        self._arrays.update({self._prefix + name: np.array(value) for name, value in entries.items()})
        if self._save_arrays:
            self._save_arrays(self._arrays)

    def load_scf_result(self) -> ScfResult | None:
        """Load the SCF result of this section.

        Returns
        -------
        ScfResult or None
            The result last passed to `write_entries`; None if there is none.
        """
        if "scf_result.energy" not in self:
            return None
        field_arrays = {field.name: self[f"scf_result.{field.name}"] for field in fields(ScfResult)}
        field_values: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in field_arrays.items()
        }
        permutation = tuple(field_arrays["mirror"].tolist())
        field_values |= {
            "mirror": MirrorPlane(permutation) if permutation else None,
            "repairs": tuple(field_arrays["repairs"].tolist()),
        }
        return ScfResult(**field_values)

    def load_or_compute(self, name: str, compute_scf_result: Callable[[], ScfResult]) -> ScfResult:
        """Load the SCF result of a nested section, or compute and save it.

        Parameters
        ----------
        name : str
            The section's name, relative to this section.
        compute_scf_result : callable
            ``() -> ScfResult``, called only if the section holds no result.

        Returns
        -------
        ScfResult
            The loaded or computed result.
        """
        section = self.get_section(name)
        if (scf_result := section.load_scf_result()) is None:
            section.write_entries(scf_result := compute_scf_result())
        return scf_result

    def clear_section(self) -> None:
        """Delete the entries of this section and its nested sections. The next write saves the deletion."""
        for name in [name for name in self._arrays if name.startswith(self._prefix)]:
            del self._arrays[name]
