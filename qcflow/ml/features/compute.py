"""Feature computation for a list of molecules, cached and optionally parallel."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import ArrayLike

from qcflow.errors import CalculationError, InputError, RejectedMoleculeError
from qcflow.ml.features.blocks import FEATURE_BLOCKS
from qcflow.ml.features.cache import read_cached_vectors, write_cached_vectors
from qcflow.ml.features.molecule import MoleculeFeatureBuilder, SparseVector
from qcflow.ml.features.table import FeatureTable, stack_vectors
from qcflow.ml.utils.parallel import map_ordered
from qcflow.molecules.identity import canonicalize_molecule
from qcflow.utils.progress import ProgressDisplay

_CACHE_FLUSH_INTERVAL_SECONDS = 30

FeatureTask = tuple[str, list[str]]  # a canonical SMILES and its uncached blocks


def try_canonicalize_smiles(smiles: object) -> tuple[str, str]:
    """Return (canonical SMILES, '') on success, and ('', error message) on failure."""
    try:
        canonical_smiles, mol = canonicalize_molecule(smiles if isinstance(smiles, str) else "")
    except RejectedMoleculeError as error:
        return "", str(error)
    return (canonical_smiles, "") if mol.GetNumHeavyAtoms() else ("", "has no atom heavier than hydrogen")


def canonicalize_smiles_column(smiles: ArrayLike) -> list[str]:
    """Canonicalize a list, Series or one-column table of SMILES. Raise InputError if any is invalid."""
    column = np.asarray(smiles, object)
    if column.ndim > 2 or column.shape[1:] not in ((), (1,)):
        raise InputError(f"expected one column of SMILES, but got an array of shape {column.shape}")
    canonical_column = []
    for index, text in enumerate(column.ravel()):
        canonical_smiles, error_message = try_canonicalize_smiles(text)
        if error_message:
            raise InputError(f"molecule {index} ({text!r}): {error_message}")
        canonical_column.append(canonical_smiles)
    return canonical_column


def _get_batch_size(blocks: Iterable[str]) -> int:
    """Return the number of molecules per task, chosen so that a task takes one or two seconds."""
    return 2 if "xtb" in blocks else 200


def compute_features(
    canonical_smiles: Sequence[str],
    blocks: Iterable[str],
    *,
    executor: Executor | None = None,
    use_cache: bool = True,
    quiet: bool = True,
) -> FeatureTable:
    """Compute `blocks` for each SMILES. A block that fails gets an empty row and a message in `errors`."""
    unique_smiles = list(dict.fromkeys(canonical_smiles))
    vectors_by_block = {
        block: read_cached_vectors(block, unique_smiles) if use_cache else {}
        for block in dict.fromkeys(blocks)
    }
    tasks = [
        (smiles, [block for block in vectors_by_block if smiles not in vectors_by_block[block]])
        for smiles in unique_smiles
    ]
    tasks = [task for task in tasks if task[1]]
    batch_size = _get_batch_size(block for _, missing_blocks in tasks for block in missing_blocks)
    batches = (tasks[start : start + batch_size] for start in range(0, len(tasks), batch_size))
    error_messages: dict[str, str] = {}
    unflushed_vectors: dict[str, dict[str, SparseVector]] = {block: {} for block in vectors_by_block}

    def flush_vectors() -> float:
        for block, vectors in unflushed_vectors.items():
            if use_cache:
                write_cached_vectors(block, vectors)
            vectors_by_block[block] |= vectors
            vectors.clear()
        return time.monotonic() + _CACHE_FLUSH_INTERVAL_SECONDS

    next_flush_time = flush_vectors()
    try:
        with ProgressDisplay(quiet).track_count("Features", len(tasks)) as advance:
            for results in map_ordered(
                _compute_batch, batches, executor if len(tasks) > batch_size else None
            ):
                for smiles, (vectors, error_message) in results.items():
                    error_messages[smiles] = error_message
                    for block, vector in vectors.items():
                        unflushed_vectors[block][smiles] = vector
                advance(len(results))
                if time.monotonic() > next_flush_time:
                    next_flush_time = flush_vectors()
    finally:
        flush_vectors()
    return FeatureTable(
        np.array(canonical_smiles, object),
        {
            block: stack_vectors(block, [vectors.get(smiles) for smiles in canonical_smiles])
            for block, vectors in vectors_by_block.items()
        },
        np.array([error_messages.get(smiles, "") for smiles in canonical_smiles], object),
    )


def _compute_batch(tasks: Sequence[FeatureTask]) -> dict[str, tuple[dict[str, SparseVector], str]]:
    results = {}
    for smiles, blocks in tasks:
        molecule = MoleculeFeatureBuilder(smiles)
        vectors = {}
        error_message = ""
        for block in blocks:
            try:
                vectors[block] = FEATURE_BLOCKS[block].compute_vector(molecule)
            # RDKit raises RuntimeError or ValueError for a molecule that it cannot handle.
            except (CalculationError, RuntimeError, ValueError) as error:
                error_message = f"no {block} features: {error}"
        results[smiles] = vectors, error_message
    return results
