"""Statistics of a table's records that are not in its columns, collected in one streaming pass."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from qcflow.properties.registry import get_part_name, has_part, list_parts
from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.store.results import ProjectResults


@dataclass
class RecordStatistics:
    computed_counts: Counter[str] = field(default_factory=Counter)  # molecules, by part
    # The molecule and the message of each failure, by cause and part.
    failures: defaultdict[tuple[str, str], list[tuple[str, str]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    core_seconds: dict[str, float] = field(default_factory=dict)  # by molecule, if it used no GPU
    total_core_seconds: float = 0.0
    gpu_seconds: float = 0.0
    gradient_count: int = 0
    engines: set[str] = field(default_factory=set)
    versions: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    ecp_elements: set[str] = field(default_factory=set)  # element symbols
    geometry_count: int = 0
    checked_geometry_count: int = 0  # for imaginary modes
    followed_saddle_count: int = 0
    remaining_saddle_count: int = 0
    geometric_optimizer_count: int = 0
    trimmed_count: int = 0
    max_gradient_eh_bohr: float = 0.0
    max_s_squared: float = 0.0

    def add_record(self, record: Record, recipe: Recipe) -> None:
        self.computed_counts.update(part for part in list_parts(recipe) if has_part(record, part))
        for part in filter(record.failures.__contains__, list_parts(recipe)):
            failure = record.failures[part]
            self.failures[failure.cause, get_part_name(part)].append((record.smiles, failure.message))
        self._add_cost(record)
        if record.neutral:
            self._add_method_details(record)

    def _add_cost(self, record: Record) -> None:
        core_seconds = sum(
            entry.seconds * entry.threads for entry in record.provenance if entry.device == "cpu"
        )
        gpu_seconds = sum(entry.seconds for entry in record.provenance if entry.device != "cpu")
        if core_seconds and not gpu_seconds:
            self.core_seconds[record.smiles] = core_seconds
        self.total_core_seconds += core_seconds
        self.gpu_seconds += gpu_seconds
        self.gradient_count += sum(entry.gradients for entry in record.provenance)

    def _add_method_details(self, record: Record) -> None:
        self.trimmed_count += record.computed_smiles != record.smiles
        for entry in record.provenance:
            self.engines.add(entry.engine)
            self.ecp_elements.update(entry.method.get("core_potentials", "").split())
            for program, version in entry.versions.items():
                self.versions[program].add(version)
        for minimum in record.get_geometries().values():
            self.geometry_count += 1
            self.checked_geometry_count += minimum.lowest_mode_cm is not None
            self.followed_saddle_count += bool(minimum.saddle_energies_eh)
            self.remaining_saddle_count += minimum.on_saddle
            self.geometric_optimizer_count += minimum.optimiser == "geometric"
            self.max_gradient_eh_bohr = max(self.max_gradient_eh_bohr, minimum.max_gradient_eh_bohr)
        for ion in record.ions.values():
            self.max_s_squared = max(self.max_s_squared, ion.state.s_squared, ion.vertical.s_squared)


def collect_record_statistics(results: ProjectResults) -> RecordStatistics:
    """Collect statistics, and refresh `results` from the same records, as the project may be running."""
    statistics = RecordStatistics()
    for molecule in dict.fromkeys(row.molecule for row in results.table.rows if row.molecule):
        record = results.get_record_store(molecule).load_record()
        results.update_summary(molecule, record)
        if record:
            statistics.add_record(record, results.table.combined_recipe)
    return statistics
