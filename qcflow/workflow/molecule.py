"""Computation of all parts of a recipe for one molecule, resuming from its record and checkpoint."""

import time
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

import numpy as np
from rdkit.Chem import Crippen
from threadpoolctl import threadpool_limits

# The registry defers this import, but `threadpool_limits` applies only to libraries that are already loaded.
import qcflow.engines.tuned.engine  # noqa: F401
from qcflow.engines.dispersion import get_dispersion_library
from qcflow.engines.method import describe_method
from qcflow.engines.registry import make_engine
from qcflow.errors import CalculationError
from qcflow.molecules.bonds import get_atomic_numbers, parse_smiles_with_hydrogens
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.trim import trim_side_chains
from qcflow.properties.registry import list_missing_parts, set_part_result
from qcflow.recipe import Recipe
from qcflow.record import PROTOCOL_REVISION, Failure, Provenance, Record
from qcflow.relax.checkpoint import Checkpoint
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.units import BOHR_ANGSTROM
from qcflow.workflow.registry import REFERENCE_SECTION, compute_part
from qcflow.workflow.steps import CalculationContext, NeutralReference, optimize_neutral


def compute_molecule(record_store: RecordStore, recipe: Recipe, resources: Resources) -> Record:
    """Compute the missing parts of one molecule, and save the record after each.

    Parameters
    ----------
    record_store : RecordStore
        Identifies the molecule, and loads and saves its record and checkpoint.
    recipe : Recipe
        The method, the limits and the requested parts.
    resources : Resources
        The threads, memory and device that the engine may use.

    Returns
    -------
    Record
        The updated record. A part that raised `CalculationError` or `MemoryError` is in `failures`.
    """
    record = record_store.load_record() or _create_record(record_store, recipe)
    if list_missing_parts(record, recipe):
        with threadpool_limits(resources.threads):
            _MoleculeCalculation(record_store, record, recipe, resources).compute_missing_parts()
    if not any(map(_is_resumable, record.failures.values())):
        record_store.clear_checkpoint()
    return record


def _is_resumable(failure: Failure) -> bool:
    """Return whether a retry with more steps or memory can resume from the failed part's checkpoint."""
    return failure.cause in ("optimisation", "memory")


def _create_record(record_store: RecordStore, recipe: Recipe) -> Record:
    computed_smiles = (
        trim_side_chains(record_store.smiles) if recipe.structure.trim_side_chains else record_store.smiles
    )
    logp = Crippen.MolLogP(parse_smiles_with_hydrogens(record_store.smiles))
    return Record(
        smiles=record_store.smiles,
        computed_smiles=computed_smiles,
        recipe_key=record_store.recipe_key,
        logp=logp,
    )


class _MoleculeCalculation:
    def __init__(
        self, record_store: RecordStore, record: Record, recipe: Recipe, resources: Resources
    ) -> None:
        self._start_time = time.perf_counter()
        self._record_store = record_store
        self._record = record
        self._recipe = recipe
        self._resources = resources
        self._mol = parse_smiles_with_hydrogens(record.computed_smiles)
        self._context: CalculationContext | None = None
        # Energies from different numerics must not be subtracted, so such a checkpoint is discarded.
        numerics_key = np.array([resources.device, _get_package_versions()["qcflow"], str(PROTOCOL_REVISION)])
        saved_arrays = record_store.load_checkpoint()
        is_compatible = np.array_equal(saved_arrays.get("numerics", ()), numerics_key)
        self._checkpoint = Checkpoint(
            saved_arrays if is_compatible else {"numerics": numerics_key}, record_store.save_checkpoint
        )
        record.symbols = [atom.GetSymbol() for atom in self._mol.GetAtoms()]
        record.provenance.append(
            Provenance(
                started=datetime.now(UTC).isoformat(timespec="seconds"),
                engine=recipe.method.engine,
                device=resources.device,
                threads=resources.threads,
                versions=_get_package_versions(get_dispersion_library(recipe.method)),
                method=describe_method(recipe.method, record.symbols),
            )
        )

    def compute_missing_parts(self) -> None:
        record = self._record
        while missing_parts := list_missing_parts(record, self._recipe):
            part = missing_parts[0]
            checkpoint = self._checkpoint.get_section(part)
            try:
                self._compute_part(part, checkpoint)
            except CalculationError as error:
                record.failures[part] = Failure(cause=error.cause, message=error.message)
            except MemoryError:
                record.failures[part] = Failure(cause="memory", message="the calculation ran out of memory")
            record.provenance[-1].seconds = round(time.perf_counter() - self._start_time, 2)
            record.provenance[-1].gradients = self._context.engine.gradient_count if self._context else 0
            self._record_store.save_record(record)
            if part not in record.failures or not _is_resumable(record.failures[part]):
                checkpoint.clear_section()

    def _create_context(self) -> CalculationContext:
        """Create the context. The initial geometry selects the engine, so it is saved for a resumed run."""
        record = self._record
        recipe = self._recipe
        if "initial_positions" not in self._checkpoint:
            if record.neutral:
                positions = np.array(record.neutral.positions_angstrom)
            else:
                positions = embed_molecule(record.computed_smiles, recipe.structure).positions
            self._checkpoint.write_entries(initial_positions=positions / BOHR_ANGSTROM)
        engine = make_engine(
            get_atomic_numbers(self._mol), recipe, self._resources, self._checkpoint["initial_positions"]
        )
        record.provenance[-1].engine = engine.name
        return CalculationContext(self._mol, engine, recipe)

    def _compute_part(self, part: str, checkpoint: Checkpoint) -> None:
        context = self._context = self._context or self._create_context()
        record = self._record
        reference_section = self._checkpoint.get_section(REFERENCE_SECTION)
        if record.neutral is None:
            record.neutral, reference = optimize_neutral(
                context, self._checkpoint["initial_positions"], checkpoint
            )
            reference_section.clear_section()
            reference.save_to_checkpoint(reference_section)
            return
        reference = NeutralReference.load_or_recompute(context.engine, record.neutral, reference_section)
        set_part_result(record, part, compute_part(part, context, record.neutral, reference, checkpoint))


@cache
def _get_package_versions(dispersion_library: str | None = None) -> dict[str, str]:
    package_names = ("qcflow", "pyscf", "tblite", "rdkit", "numpy", "numba", dispersion_library)
    return {name: version(name) for name in package_names if name}
