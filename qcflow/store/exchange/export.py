"""Export of a table, its geometries or its complete records to a file."""

from itertools import chain
from pathlib import Path

from qcflow.errors import InputError
from qcflow.store.checksums import ChecksumRegistry, compute_checksum
from qcflow.store.exchange import dataset, geometries
from qcflow.store.project import is_reserved_project_path
from qcflow.store.results import ProjectResults
from qcflow.utils.files import replace_atomically

_GEOMETRY_WRITERS = {
    ".extxyz": geometries.write_extxyz,
    ".xyz": geometries.write_extxyz,
    ".sdf": geometries.write_sdf,
    ".db": geometries.write_database,
}
_SUFFIXES = (".csv", ".parquet", *_GEOMETRY_WRITERS, *dataset.SUFFIXES)


def export_results(results: ProjectResults, output_path: Path, overwrite: bool = False) -> None:
    """Export `results` in the format given by the suffix of `output_path`.

    Without `overwrite`, an existing file is replaced only if it is an unedited export.
    """
    suffix = output_path.suffix.lower()
    if output_path.is_dir() or not suffix or not output_path.name.lower().endswith(_SUFFIXES):
        raise InputError(
            f"cannot export to {output_path}: the file name must end in one of {', '.join(_SUFFIXES)}"
        )
    if is_reserved_project_path(output_path):
        raise InputError(f"cannot export to {output_path}: that path is reserved for project files")
    if not results.table.rows:
        raise InputError(f"{results.path} has no rows to export")
    registry = ChecksumRegistry(results.project.path, "exports")
    with replace_atomically(output_path) as temporary_path:
        if suffix == ".csv":
            temporary_path.write_bytes(results.to_csv())
        elif suffix == ".parquet":
            results.to_dataframe().to_parquet(temporary_path, index=False)
        elif suffix not in _GEOMETRY_WRITERS:
            dataset.write_dataset(temporary_path, results)
        else:
            frames = geometries.iter_geometry_frames(results)
            if (first_frame := next(frames, None)) is None:
                raise InputError(f"{results.project.path} has no relaxed geometry yet")
            _GEOMETRY_WRITERS[suffix](temporary_path, chain([first_frame], frames))
        checksum = compute_checksum(temporary_path)
        previous_checksum = compute_checksum(output_path)
        if previous_checksum and not (
            overwrite or previous_checksum == checksum or previous_checksum in registry
        ):
            raise InputError(
                f"{output_path} exists and is not an unedited export of this project; "
                "choose another name, or pass --overwrite"
            )
        if checksum:
            registry.add_checksum(checksum)
