"""The append-only log of a project's inputs: lists with their recipes, removals and renamed molecules.

Each entry is an immutable file whose name includes a hash of its content. Concurrent runs therefore need
no lock, and every reader replays the same files in the same order.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qcflow.recipe import Recipe
from qcflow.store.rows import Correction, InputRow
from qcflow.utils.files import write_atomically


@dataclass(frozen=True)
class ListEntry:
    recipe: Recipe
    rows: Sequence[InputRow]
    corrections: Sequence[Correction] = ()


@dataclass(frozen=True)
class RemovalEntry:
    recipe: Recipe  # selects the table
    removed_ids: Sequence[str]


@dataclass(frozen=True)
class RenamingEntry:
    renamed_molecules: dict[str, str]  # maps the old canonical SMILES to the new one


InputLogEntry = ListEntry | RemovalEntry | RenamingEntry


@dataclass(frozen=True)
class InputLog:
    directory: Path

    def list_entry_names(self) -> list[str]:
        return sorted(path.name for path in self.directory.glob("[0-9]" * 6 + "-*.json"))

    def read_entry(self, name: str) -> InputLogEntry | None:
        """Return the entry in the file `name`, or None if that file is corrupt."""
        try:
            content = json.loads((self.directory / name).read_bytes())
            if "renamed_molecules" in content:
                return RenamingEntry(dict(content["renamed_molecules"]))
            recipe = Recipe.model_validate(content["recipe"])
            if "removed_ids" in content:
                return RemovalEntry(recipe, list(content["removed_ids"]))
            corrections = [Correction(*correction) for correction in content.get("corrections", ())]
            return ListEntry(recipe, [InputRow(**row) for row in content["rows"]], corrections)
        except (ValueError, KeyError, TypeError):
            return None

    def append_entry(self, entry: InputLogEntry) -> None:
        content = json.dumps(entry, default=_encode_object).encode()
        sequence_number = 1 + max((int(name[:6]) for name in self.list_entry_names()), default=0)
        name = f"{sequence_number:06}-{hashlib.sha256(content).hexdigest()[:16]}.json"
        write_atomically(self.directory / name, content)


def _encode_object(value: object) -> dict[str, object]:
    return value.model_dump(mode="json") if isinstance(value, Recipe) else vars(value)
