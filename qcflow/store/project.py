"""A project directory: its tables, and the addition of input rows to them."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from qcflow.errors import InputError
from qcflow.recipe import Recipe, find_builtin_recipes, load_recipe
from qcflow.store import layout
from qcflow.store.backup import back_up_file, move_to_backup
from qcflow.store.checksums import ChecksumRegistry, compute_checksum
from qcflow.store.input_log import InputLog, InputLogEntry, ListEntry, RemovalEntry, RenamingEntry
from qcflow.store.layout import CACHE_DIRECTORY, INPUT_LOG_DIRECTORY, RECORDS_DIRECTORY, is_project
from qcflow.store.rows import Correction, InputRow
from qcflow.store.tables import ResultTable, create_table
from qcflow.utils.files import remove_stale_temporary_files
from qcflow.utils.progress import print_warning


class Project:
    def __init__(self, path: Path, *, is_receiving_list: bool = False) -> None:
        """Open an existing project without writing to it.

        If corrupt input log entries leave no table, raise `InputError` unless `is_receiving_list` is true.
        """
        self.path = path.expanduser().absolute()
        layout.require_project(path)
        self.tables: list[ResultTable] = []
        self._input_log = InputLog(self.path / INPUT_LOG_DIRECTORY)
        self._corrupt_paths: list[Path] = []
        self.replayed_entry_names: list[str] = []
        self.replay_new_entries()
        for corrupt_path in self._corrupt_paths:
            message = f"{corrupt_path} is corrupt, so its rows are missing: run that list again"
            if not (self.tables or is_receiving_list):
                raise InputError(message)
            print_warning(message)

    @classmethod
    def open_or_create(cls, path: Path, input_paths: Collection[Path] = ()) -> "Project":
        """Open a project, or create one if `path` is missing, empty or contains only `input_paths`."""
        layout.initialise_directory(path.expanduser(), input_paths)
        return cls(path, is_receiving_list=True)

    def replay_new_entries(self) -> bool:
        """Apply the input log entries added since the last call, and return whether the log has changed."""
        entry_names = self._input_log.list_entry_names()
        if entry_names == self.replayed_entry_names:
            return False
        if entry_names[: len(self.replayed_entry_names)] != self.replayed_entry_names:
            self.tables = []
            self.replayed_entry_names = []
        for entry_name in entry_names[len(self.replayed_entry_names) :]:
            if entry := self._input_log.read_entry(entry_name):
                self._apply_entry(entry)
            else:
                self._corrupt_paths.append(self._input_log.directory / entry_name)
        self.replayed_entry_names = entry_names
        return True

    def add_rows(
        self, recipe: Recipe, rows: Sequence[InputRow], corrections: Sequence[Correction] = ()
    ) -> ResultTable:
        """Merge `rows` into the table of `recipe`. No entry is logged if the table would not change."""
        # List before replaying, so that the table of every results file from a concurrent run is known.
        existing_names = {entry.name for entry in self.path.iterdir()}
        self.replay_new_entries()
        table = self.select_table(recipe)
        if not table.recipes and table.file_name in existing_names:
            checksum = compute_checksum(self.path / table.file_name)
            if checksum and checksum not in ChecksumRegistry(self.path, table.file_name):
                raise InputError(
                    f"{self.path / table.file_name} would be overwritten by this recipe's results: rename it"
                )
        if table.add_rows(recipe, rows, corrections) != table:
            self.append_entry(ListEntry(recipe, rows, corrections))
        self.write_index()
        return self.get_table(recipe)

    def append_entry(self, entry: InputLogEntry) -> None:
        self.write_index()  # upgrades the format version first
        self._input_log.append_entry(entry)
        self.replay_new_entries()

    def write_index(self) -> None:
        """Back up corrupt input log entries and write the index. Every writing command calls this first."""
        if self._corrupt_paths:
            # A results file may contain the only other copy of the rows.
            for path in self.path.glob("results*.csv"):
                back_up_file(self.path, path)
            for path in self._corrupt_paths:
                with suppress(FileNotFoundError):
                    move_to_backup(self.path, path)
            self._corrupt_paths = []
            self.replay_new_entries()
        layout.write_index(self.path, self.tables)

    def remove_temporary_files(self) -> None:
        """Remove the temporary files of processes that were killed during a write."""
        for directory in (self.path, self.path / CACHE_DIRECTORY):
            remove_stale_temporary_files(directory, may_contain_user_files=True)
        for directory in (self.path / INPUT_LOG_DIRECTORY, *self.path.glob(f"{RECORDS_DIRECTORY}/*/*")):
            remove_stale_temporary_files(directory)

    def get_table(self, recipe: Recipe | str | Path | None = None) -> ResultTable:
        """Return the table with the results of `recipe`, or the first table if `recipe` is None."""
        if not self.tables:
            raise InputError(f"{self.path} has no molecules yet")
        if recipe is None:
            return self.tables[0]
        requested_recipe = self.resolve_recipe(recipe)
        table = self.select_table(requested_recipe)
        if not table.recipes:
            available_tables = "; ".join(
                f"'{table.combined_recipe.name}' in {table.file_name}" for table in self.tables
            )
            raise InputError(
                f"{self.path} has no results for this recipe '{requested_recipe.name}', "
                f"only {available_tables}"
            )
        return table

    def resolve_recipe(self, recipe: Recipe | str | Path) -> Recipe:
        """Load a recipe as `load_recipe` does, but also accept the name of a recipe stored in the project."""
        if _is_custom_recipe_name(recipe):
            recipes_by_name = {
                stored_recipe.name: stored_recipe for table in self.tables for stored_recipe in table.recipes
            }
            return recipes_by_name.get(str(recipe)) or load_recipe(recipe)
        return load_recipe(recipe)

    def select_table(self, recipe: Recipe) -> ResultTable:
        """Return the table that accepts `recipe`, or else a new table without recipes or rows."""
        matching_tables = (table for table in self.tables if table.accepts_recipe(recipe))
        return next(matching_tables, None) or create_table(recipe, [table.file_name for table in self.tables])

    def _apply_entry(self, entry: InputLogEntry) -> None:
        match entry:
            case ListEntry(recipe, rows, corrections):
                table = self.select_table(recipe).add_rows(recipe, rows, corrections)
                tables_by_file_name = {old_table.file_name: old_table for old_table in self.tables}
                self.tables = list((tables_by_file_name | {table.file_name: table}).values())
            case RemovalEntry(recipe, removed_ids):
                selected_table = self.select_table(recipe)
                self.tables = [
                    table.remove_rows(removed_ids) if table is selected_table else table
                    for table in self.tables
                ]
            case RenamingEntry(renamed_molecules):
                self.tables = [table.rename_molecules(renamed_molecules) for table in self.tables]


def resolve_project_recipe(project_directory: Path, recipe: Recipe | str | Path) -> Recipe | str | Path:
    """Resolve a recipe name that only the project stores, as after an import; return any other unchanged."""
    if _is_custom_recipe_name(recipe) and is_project(project_directory):
        return Project(project_directory).resolve_recipe(recipe)
    return recipe


def is_reserved_project_path(path: Path) -> bool:
    """Return whether `path`, which need not exist, is or lies under a reserved name of a project."""
    # Also check the unresolved path, since a project file may be a symbolic link to another directory.
    path_variants = (path.resolve(), path.parent.resolve() / path.name)
    candidates = (candidate for variant in path_variants for candidate in (variant, *variant.parents))
    return any(
        layout.is_reserved_name(candidate.name) and is_project(candidate.parent) for candidate in candidates
    )


def find_results_file(path: Path) -> tuple[Project, ResultTable] | None:
    """Return the project and the table whose results file is `path` or its link target, if any."""
    for file_path in (path, path.resolve()):
        if layout.is_reserved_name(file_path.name) and is_project(file_path.parent):
            project = Project(file_path.parent, is_receiving_list=True)
            if table := next((table for table in project.tables if table.file_name == file_path.name), None):
                return project, table
    return None


def _is_custom_recipe_name(recipe: Recipe | str | Path) -> bool:
    return isinstance(recipe, str) and recipe not in find_builtin_recipes() and not Path(recipe).is_file()
