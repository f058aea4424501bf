"""Import of a dataset into a project. The whole file is validated first, and no stored result is lost."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from rdkit import Chem, rdBase

from qcflow.engines.method import check_method
from qcflow.errors import InputError, RejectedMoleculeError
from qcflow.molecules.bonds import parse_smiles_with_hydrogens
from qcflow.molecules.checking import check_rows
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.molecules.reading import ParsedRow
from qcflow.properties.registry import collect_part_results, get_part_name, list_part_specs, list_parts
from qcflow.properties.revisions import is_stale
from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.store.atom_mapping import convert_record_smiles
from qcflow.store.exchange.dataset import DatasetEntry, read_dataset
from qcflow.store.key_migration import rekey_project
from qcflow.store.project import Project
from qcflow.store.records import MergingRecordStore, RecordStore, merge_records, rank_record
from qcflow.store.results import ProjectResults
from qcflow.store.results_writer import write_results
from qcflow.store.rows import InputRow
from qcflow.store.staging import supersede_record
from qcflow.utils.progress import print_warning

ImportAction = Literal["added", "extended", "replaced", "kept"]
_SerialisedRecord = tuple[Recipe, str]  # the record as JSON, which needs far less memory

_WRITER_THREAD_COUNT = 8  # saving is I/O-bound


@dataclass(frozen=True)
class ImportResult:
    results: ProjectResults
    recipe: Recipe  # the dataset's recipe with the fewest parts, under which all its molecules are finished
    action_counts: Counter[ImportAction]  # the number of dataset records for each action


def import_dataset(dataset_path: Path, project_directory: Path) -> ImportResult:
    dataset_path = dataset_path.expanduser()
    rows, records, unloaded_plugin_recipes = _read_validated_dataset(dataset_path)
    project = Project.open_or_create(project_directory, [dataset_path])
    rekey_project(project, (row.molecule for _, row in rows if row.molecule))
    project.write_index()
    # Write records before rows, so that an interruption leaves no pending row that a run would recompute.
    executor = ThreadPoolExecutor(_WRITER_THREAD_COUNT)
    try:
        action_counts = Counter(executor.map(partial(_import_record, project), records.values()))
    finally:
        executor.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the queue
    recipes = sorted(
        dict.fromkeys(recipe for recipe, _ in rows),
        key=lambda recipe: (len(list_parts(recipe)), recipe in unloaded_plugin_recipes),
    )
    _add_dataset_rows(project, rows, recipes, unloaded_plugin_recipes)
    # There is more than one table only if the project has a spectrum with other settings.
    for recipe in {project.get_table(recipe).file_name: recipe for recipe in recipes}.values():
        results = ProjectResults(project, recipe)
        write_results(results)
    return ImportResult(results, recipes[0], action_counts)


def _add_dataset_rows(
    project: Project,
    rows: Sequence[tuple[Recipe, InputRow]],
    recipes: Sequence[Recipe],
    unloaded_plugin_recipes: Collection[Recipe],
) -> None:
    """Add `rows` so that each requests only the parts of its recipe. `recipes` ascend in part count."""
    # `list_parts` omits the parts of an unloaded plugin, so these recipes must not receive other rows.
    # They are added first, because a row keeps its earlier recipe if a later one has the same parts.
    for recipe in recipes:
        if recipe in unloaded_plugin_recipes:
            project.add_rows(recipe, [row for row_recipe, row in rows if row_recipe == recipe])
    for recipe in recipes:
        if recipe not in unloaded_plugin_recipes:
            # Include the rows of recipes with more parts, which preserves the dataset's row order.
            requested_parts = set(list_parts(recipe))
            project.add_rows(
                recipe, [row for row_recipe, row in rows if requested_parts <= set(list_parts(row_recipe))]
            )


def _read_validated_dataset(
    dataset_path: Path,
) -> tuple[list[tuple[Recipe, InputRow]], dict[str, _SerialisedRecord], set[Recipe]]:
    """Return the rows with their recipes, and the records keyed by canonical SMILES.

    The third value is the set of recipes that have a record with a part of an unloaded plugin.
    """
    recipes, entries = read_dataset(dataset_path)
    _require_one_table(recipes, dataset_path)
    rows = []
    records = dict[str, _SerialisedRecord]()
    record_hashes: dict[str, int] = {}  # keyed by the SMILES stored in the record
    saved_molecules: dict[str, str] = {}
    unloaded_plugin_recipes = set()
    validation_recipe = recipes[0] if _is_method_accepted(recipes[0]) else Recipe()
    for location, entry in entries:
        recipe = recipes[entry.recipe]
        row = ParsedRow(entry.line, entry.id, entry.smiles, entry.columns, entry.problem)
        [validation] = check_rows([row], validation_recipe)
        canonical_smiles = validation.canonical
        atom_count = validation.atom_count or 0
        reason = validation.reason
        if canonical_smiles is None and (canonical_smiles := _find_saved_molecule(entry, saved_molecules)):
            atom_count = parse_smiles_with_hydrogens(canonical_smiles).GetNumAtoms()
            reason = None
        rows.append(
            (
                recipe,
                InputRow(
                    dataset_path.name, **vars(row), molecule=canonical_smiles, atoms=atom_count, reason=reason
                ),
            )
        )
        if entry.record is None:
            continue
        if _has_unregistered_part(entry.record):
            unloaded_plugin_recipes.add(recipe)
        if canonical_smiles is None or _is_other_stereoisomer(entry.record.smiles, canonical_smiles):
            skip_reason = (
                reason or f"it belongs to {entry.record.smiles}, whose stereochemistry differs from the row's"
            )
            print_warning(f"{location}: the record is skipped: {skip_reason}")
            continue
        if problem := next(_iter_record_problems(entry.record, canonical_smiles, recipe), None):
            raise InputError(f"{location}: the record {problem}")
        try:
            record = convert_record_smiles(entry.record, canonical_smiles)
        except InputError as error:
            print_warning(f"{location}: the record is skipped: {error}")
            continue
        record_json = record.model_dump_json()
        if record_hashes.setdefault(entry.record.smiles, hash(record_json)) != hash(record_json):
            raise InputError(f"{location}: an earlier line has another record for {canonical_smiles}")
        # If the exporting version treated two SMILES of this molecule as distinct, each has a record.
        earlier_record = (
            Record.model_validate_json(records[canonical_smiles][1]) if canonical_smiles in records else None
        )
        if earlier_record is None or rank_record(record, recipe) > rank_record(earlier_record, recipe):
            records[canonical_smiles] = recipe, record_json
    return rows, records, unloaded_plugin_recipes


def _has_unregistered_part(record: Record) -> bool:
    part_names = set(map(get_part_name, [*record.plugin_results, *record.failures]))
    return not part_names <= {spec.name for spec in list_part_specs()}


def _is_method_accepted(recipe: Recipe) -> bool:
    """Return whether this version supports the method. If not, its results are imported as stale."""
    try:
        check_method(recipe.method)
    except InputError:
        return False
    return True


def _find_saved_molecule(entry: DatasetEntry, saved_molecules: dict[str, str]) -> str | None:
    """Return the record key of a row that the exporting version computed and this version rejects.

    The exporting project keeps the same key. Only the first row of a molecule has the record, so
    `saved_molecules` accumulates the keys, indexed by RDKit's SMILES of the row.
    """
    with rdBase.BlockLogs():
        row_mol = None if entry.problem else Chem.MolFromSmiles(entry.smiles)
        record_mol = entry.record and Chem.MolFromSmiles(entry.record.smiles)
    if row_mol is None:
        return None
    if entry.record and record_mol and _have_same_graph(row_mol, record_mol):
        saved_molecules[Chem.MolToSmiles(row_mol)] = (
            _try_canonicalize_smiles(entry.record.smiles) or entry.record.smiles
        )
    return saved_molecules.get(Chem.MolToSmiles(row_mol))


def _have_same_graph(first_mol: Chem.Mol, second_mol: Chem.Mol) -> bool:
    return bool(first_mol.HasSubstructMatch(second_mol) and second_mol.HasSubstructMatch(first_mol))


def _require_one_table(recipes: Sequence[Recipe], dataset_path: Path) -> None:
    spectra = {recipe.spectrum for recipe in recipes} - {None}
    if len({recipe.key for recipe in recipes}) > 1 or len(spectra) > 1:
        raise InputError(f"{dataset_path} mixes recipes whose results cannot share one table")


def _iter_record_problems(record: Record, canonical_smiles: str, recipe: Recipe) -> Iterator[str]:
    """Yield the reasons why `record` is invalid for `canonical_smiles` and `recipe`.

    Consume only the first reason: each check assumes that the earlier ones passed.
    """
    if record.recipe_key != recipe.key:
        yield f"was computed with other settings than those of the recipe '{recipe.name}'"
    if (_try_canonicalize_smiles(record.smiles) or record.smiles) != canonical_smiles:
        yield f"belongs to {record.smiles}, not to {canonical_smiles}"
    may_be_trimmed = recipe.structure.trim_side_chains and _try_canonicalize_smiles(record.computed_smiles)
    if record.computed_smiles != record.smiles and not may_be_trimmed:
        yield f"was computed for {record.computed_smiles}, not for {canonical_smiles}"
    if record.neutral is None:
        if part_results := collect_part_results(record):
            yield f"has a result for {', '.join(part_results)}, but no neutral"
        return
    symbols = [atom.GetSymbol() for atom in parse_smiles_with_hydrogens(record.computed_smiles).GetAtoms()]
    if record.symbols != symbols or len(record.neutral.lumo_weights) != len(symbols):
        yield f"does not have the atoms of {record.computed_smiles}"
    for state, minimum in record.get_geometries().items():
        if list(map(len, minimum.positions_angstrom)) != [3] * len(symbols):
            yield f"does not have three coordinates for each of the {state}'s {len(symbols)} atoms"
    if len(record.neutral.frontier_orbitals_eh) != 4:
        yield "does not have four frontier orbitals"
    for spectrum in record.spectra.values():
        if not 0 < len(spectrum.energies_ev) == len(spectrum.oscillator_strengths):
            yield "has a spectrum without one oscillator strength for each state"


def _is_other_stereoisomer(record_smiles: str, row_smiles: str) -> bool:
    """Return whether two SMILES differ only in stereo elements, which an earlier version may have dropped."""
    if record_smiles == row_smiles:
        return False
    canonical_smiles = _try_canonicalize_smiles(record_smiles)
    if canonical_smiles is None or canonical_smiles == row_smiles:
        return False
    return len({Chem.CanonSmiles(smiles, useChiral=False) for smiles in (canonical_smiles, row_smiles)}) == 1


def _try_canonicalize_smiles(smiles: str) -> str | None:
    try:
        return canonicalize_smiles(smiles)
    except RejectedMoleculeError:
        return None


def _import_record(project: Project, serialised_record: _SerialisedRecord) -> ImportAction:
    """Save, merge or skip one dataset record, and return the action. A replaced record is backed up."""
    recipe, record_json = serialised_record
    record = Record.model_validate_json(record_json)
    record_store = MergingRecordStore(project.path, record.recipe_key, record.smiles)
    stored_record = record_store.load_record()
    if (
        stored_record
        and record.protocol_revision < stored_record.protocol_revision
        and is_stale(record, recipe)
    ):
        return "kept"
    if stored_record is None or (stored_record.neutral is None and record.neutral):
        record_store.save_record(record)
        record_store.clear_checkpoint()  # it belongs to a different neutral geometry
        return "added"
    imported_parts = set(collect_part_results(record))
    stored_parts = set(collect_part_results(stored_record))
    has_all_parts = imported_parts >= stored_parts
    if record.protocol_revision > stored_record.protocol_revision and (
        has_all_parts or (record.neutral and is_stale(stored_record, recipe))
    ):
        supersede_record(RecordStore(project.path, record.recipe_key, record.smiles), record)
        return "replaced"
    new_parts = imported_parts - stored_parts
    if new_parts and (record.neutral, record.adoptions) == (stored_record.neutral, stored_record.adoptions):
        record_store.save_record(merge_records(record, stored_record))
        return "extended"
    return "kept"
