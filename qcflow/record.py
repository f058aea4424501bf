"""The stored record of one molecule: raw energies and geometries, with diagnostics and provenance.

Field names and literals are part of the file format. Suffixes give units: `_eh` is hartree, `_cm` is cm⁻¹.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from qcflow.errors import Cause
from qcflow.recipe import Carrier

if TYPE_CHECKING:
    import numpy as np

FORMAT_VERSION = 1
PROTOCOL_REVISION = 4  # the last entry of `qcflow.properties.revisions.REVISIONS`
# Records of these releases have no `protocol_revision` field.
_REVISION_BY_RELEASE = {"0.1.0": 1, "0.2.0": 2, "0.3.0": 3}

# Below this `Ion.orbital_overlap`, the two geometries are in different electronic states.
SAME_STATE_OVERLAP = 0.7
# The energy window of `Ion.other_minima`: twice kT at room temperature.
SIMILAR_ENERGY_EV = 0.05

Positions = list[list[float]]  # shape (atom count, 3)


class StoredModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class State(StoredModel):
    """One converged electronic state at one geometry."""

    energy_eh: float  # total energy, including any dispersion correction
    s_squared: float = 0.0  # ⟨S²⟩
    scf_repairs: list[str] = []  # the SCF fallbacks that were needed, such as "level-shift"


class Minimum(StoredModel):
    """A relaxed geometry and its electronic state."""

    positions_angstrom: Positions  # in the order of `Record.symbols`
    state: State  # the electronic state at this geometry
    max_gradient_eh_bohr: float  # largest absolute component of the nuclear gradient
    steps: int  # count of DFT optimisation steps that led to this geometry
    # "guided" is the xTB surrogate optimiser, and "geometric" is the geomeTRIC fallback.
    optimiser: Literal["guided", "geometric"] = "guided"
    planar: bool = False  # whether the state has the mirror plane z = 0; atoms may lie outside that plane
    # The lowest mode that the curvature check found, negative if imaginary; None if not checked.
    lowest_mode_cm: float | None = None
    frequencies_cm: list[float] | None = None  # all harmonic frequencies, if `curvature` is "frequencies"
    saddle_energies_eh: list[float] = []  # of the saddle points passed before this geometry, in order
    on_saddle: bool = False  # whether a mode is imaginary, but following it found no lower geometry


class Neutral(Minimum):
    """The minimum of the closed-shell neutral, Q0."""

    # Orbital energies from HOMO-1 to LUMO+1; None where the basis has no such orbital.
    frontier_orbitals_eh: list[float | None]
    lumo_weights: list[float]  # Löwdin population of the LUMO on each atom
    dipole_debye: float  # norm of the dipole moment
    triplet_energy_eh: float | None = None  # at this geometry; computed only where the gap is small


class OtherMinimum(StoredModel):
    """An ion minimum reached by another displacement from a saddle point."""

    energy_eh: float  # the ion at that minimum
    neutral_energy_eh: float  # the neutral at the same geometry


class Ion(Minimum):
    """The minimum of the cation or anion, Q±, with the other energies of the four-point scheme."""

    vertical: State  # the ion at the neutral's geometry
    neutral: State  # the neutral at the ion's geometry
    # The neutral energy at Q0, if it was recomputed for this ion: energies from another device or release
    # need not be comparable with `Record.neutral.state.energy_eh`.
    ground_energy_eh: float | None = None
    # The energy of the neutral after relaxation from Q±, if that is below its energy at Q0.
    lower_neutral_energy_eh: float | None = None
    other_minima: list[OtherMinimum] = []  # within `SIMILAR_ENERGY_EV` of this minimum
    # Absolute overlap of the carrier orbitals at Q0 and Q±; small if the electronic state changed.
    orbital_overlap: float
    rmsd_angstrom: float = 0.0  # between Q0 and Q±, over non-hydrogen atoms
    largest_twist_deg: float = 0.0  # largest torsion change between Q0 and Q±, over non-hydrogen atoms


class Excitations(StoredModel):
    """The singlet excitations of the neutral at Q0."""

    energies_ev: list[float]  # ascending
    oscillator_strengths: list[float]  # one per element of `energies_ev`


class Failure(StoredModel):
    """Why a part has no result."""

    cause: Cause  # the category, by which failures are grouped and retried
    message: str  # shown in the `error` column


class Provenance(StoredModel):
    """The environment and cost of one run that added to a record."""

    started: str  # ISO 8601 timestamp, in UTC
    engine: str  # `Engine.name`
    device: str  # `Resources.device`
    threads: int  # `Resources.threads`
    versions: dict[str, str]  # by package name
    method: dict[str, str] = {}  # the resolved level of theory, from `describe_method`
    seconds: float = 0.0  # wall time
    gradients: int = 0  # count of DFT gradient evaluations


class Record(StoredModel):
    """All results for one molecule and one recipe key.

    Atoms are in the order of `Chem.AddHs(Chem.MolFromSmiles(computed_smiles))`.
    """

    format_version: int = FORMAT_VERSION  # of the file format
    protocol_revision: int = PROTOCOL_REVISION  # of the computational protocol that produced the results
    smiles: str  # canonical
    computed_smiles: str  # differs from `smiles` where side chains were trimmed
    recipe_key: str  # `Recipe.key`
    symbols: list[str] = []  # the element of each atom
    logp: float | None = None  # Wildman-Crippen, of the untrimmed molecule
    neutral: Neutral | None = None  # None until computed
    # Up to revision 3: how often a lower neutral minimum, reached from an ion's geometry, replaced `neutral`.
    adoptions: int = 0
    ions: dict[Carrier, Ion] = {}  # "hole" is the cation, and "electron" is the anion
    spectra: dict[str, Excitations] = {}  # by `Spectrum.key`
    failures: dict[str, Failure] = {}  # by part
    provenance: list[Provenance] = []  # one entry per run, oldest first
    # Results of plugin parts, by part. The JSON schema describes only the built-in fields.
    plugin_results: SkipJsonSchema[dict[str, JsonValue]] = {}

    @model_validator(mode="after")
    def _infer_missing_revision(self) -> Self:
        is_stored = "format_version" in self.model_fields_set or bool(self.provenance)
        if is_stored and "protocol_revision" not in self.model_fields_set:
            self.protocol_revision = _infer_revision(
                entry.versions.get("qcflow", "") for entry in self.provenance
            )
        self.model_fields_set.add("protocol_revision")  # this validator runs again on a nested instance
        return self

    @model_serializer(mode="wrap")
    def _omit_empty_plugin_results(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit `plugin_results` if it is empty, since versions without this field reject unknown keys."""
        content: dict[str, Any] = serialize(self)
        if not self.plugin_results:
            content.pop("plugin_results", None)
        return content

    def get_atomic_numbers(self) -> "np.ndarray":
        # Deferred imports keep `qcflow status` fast.
        import numpy as np
        from ase.data import atomic_numbers

        return np.array([atomic_numbers[symbol] for symbol in self.symbols], dtype=int)

    def get_geometries(self) -> dict[str, Minimum]:
        minima = {
            "neutral": self.neutral,
            "cation": self.ions.get("hole"),
            "anion": self.ions.get("electron"),
        }
        return {name: minimum for name, minimum in minima.items() if minimum is not None}


def _infer_revision(qcflow_versions: Iterable[str]) -> int:
    """Return the revision of a record without `protocol_revision`, from the oldest of `qcflow_versions`."""
    latest_revision = max(_REVISION_BY_RELEASE.values())
    return min(
        (_REVISION_BY_RELEASE.get(version, latest_revision) for version in qcflow_versions),
        default=latest_revision,
    )
