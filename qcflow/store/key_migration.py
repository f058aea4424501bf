"""Migration of a project's rows and records to new keys when their canonical SMILES change."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from rdkit import rdBase

from qcflow import geometry, molecules
from qcflow.errors import InputError, RejectedMoleculeError
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.recipe import Recipe
from qcflow.store.atom_mapping import convert_record_smiles
from qcflow.store.backup import move_to_backup
from qcflow.store.input_log import RenamingEntry
from qcflow.store.layout import CACHE_DIRECTORY
from qcflow.store.project import Project
from qcflow.store.records import MergingRecordStore, RecordStore, rank_record
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import write_results
from qcflow.store.staging import supersede_record
from qcflow.utils.files import write_if_changed
from qcflow.utils.progress import print_warning

# Up to this count, canonicalising every molecule takes less than a second.
_MAX_UNCACHED_MOLECULES = 500


def rekey_project(project: Project, canonical_molecules: Iterable[str] = ()) -> None:
    """Update all keys to the current canonical SMILES. `canonical_molecules` are assumed to be current.

    The records are copied, the input log is updated, and only then are the old files removed, so an
    interruption at any step loses no data.
    """
    renamed_molecules = find_renamed_molecules(project, canonical_molecules)
    if not renamed_molecules:
        return
    project.write_index()
    old_stores = []
    for recipe in {table.combined_recipe.key: table.combined_recipe for table in project.tables}.values():
        for old_smiles, new_smiles in renamed_molecules.items():
            old_store = RecordStore(project.path, recipe.key, old_smiles)
            old_stores.append((old_store, _copy_record(old_store, new_smiles, recipe)))
    project.append_entry(RenamingEntry(renamed_molecules))
    for old_store, is_copied in old_stores:
        _remove_files(old_store, is_copied)
    for table in project.tables:
        write_results(ProjectResults(project, table.combined_recipe))


def find_renamed_molecules(project: Project, canonical_molecules: Iterable[str] = ()) -> dict[str, str]:
    """Map each stored SMILES that is no longer canonical to its current canonical SMILES."""
    stored_smiles = {smiles for table in project.tables for smiles in table.requested_recipes}
    current_smiles = set(canonical_molecules)
    uses_cache = len(stored_smiles | current_smiles) > _MAX_UNCACHED_MOLECULES
    cache_path = project.path / CACHE_DIRECTORY / "canonical.json"
    if uses_cache:
        current_smiles |= _read_cache(cache_path)
    new_smiles_by_old = {
        smiles: _canonicalize_or_keep_smiles(smiles) for smiles in sorted(stored_smiles - current_smiles)
    }
    if uses_cache:
        content = {
            "key": compute_identity_key(),
            "molecules": sorted(current_smiles.union(new_smiles_by_old.values())),
        }
        with suppress(OSError):  # a read-only project is checked again next time
            write_if_changed(cache_path, json.dumps(content).encode())
    return {
        old_smiles: new_smiles
        for old_smiles, new_smiles in new_smiles_by_old.items()
        if old_smiles != new_smiles
    }


@cache
def compute_identity_key() -> str:
    """Return a key of the versions and source code that can change a canonical SMILES."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in list_identity_sources())).hexdigest()[:16]
    return f"{rdBase.rdkitVersion} {version('qcflow')} {digest}"


def list_identity_sources() -> list[Path]:
    """List the source files on which a canonical SMILES can depend. `geometry` defines the set of metals."""
    directories = [Path(molecules.__file__).parent, Path(geometry.__file__).parent]
    return [path for directory in directories for path in sorted(directory.rglob("*.py"))]


def _read_cache(path: Path) -> set[str]:
    """Return the SMILES cached as canonical; empty if the file is missing, corrupt or out of date."""
    try:
        content = json.loads(path.read_bytes())
        return set(content["molecules"]) if content["key"] == compute_identity_key() else set()
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _canonicalize_or_keep_smiles(smiles: str) -> str:
    try:
        return canonicalize_smiles(smiles)
    except RejectedMoleculeError:
        return smiles  # a molecule that is no longer accepted keeps its key and its results


def _copy_record(old_store: RecordStore, new_smiles: str, recipe: Recipe) -> bool:
    """Copy a record to the key `new_smiles`, and return whether that key now has this record."""
    record = old_store.load_record()
    if record is None:
        return False
    try:
        record = convert_record_smiles(record, new_smiles)
    except InputError as error:
        print_warning(
            f"{error}: its record is moved to the project's backup directory and will be recomputed"
        )
        return False
    new_store = RecordStore(old_store.project_directory, old_store.recipe_key, new_smiles)
    stored_record = MergingRecordStore.from_store(new_store).load_record()
    if stored_record and rank_record(stored_record, recipe) >= rank_record(record, recipe):
        return stored_record == record
    supersede_record(new_store, record)
    return True


def _remove_files(record_store: RecordStore, is_copied: bool) -> None:
    """Remove or back up an old key's records, and delete its checkpoints, whose atom order is obsolete."""
    if is_copied:
        record_store.record_path.unlink(missing_ok=True)
    for store in (
        record_store,
        RecordStore(
            record_store.project_directory, record_store.recipe_key, record_store.smiles, is_staging=True
        ),
    ):
        store.clear_checkpoint()
        with suppress(FileNotFoundError):
            move_to_backup(record_store.project_directory, store.record_path)
