"""The on-disk feature cache. Files are added atomically and never modified, so processes can share it."""

import uuid
import warnings
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from rdkit import rdBase

from qcflow.ml.features.blocks import FEATURE_BLOCKS
from qcflow.ml.features.molecule import SparseVector
from qcflow.ml.utils.cache_root import get_cache_root
from qcflow.molecules.bonds import parse_smiles_with_hydrogens
from qcflow.molecules.embed import needs_extended_search
from qcflow.utils.files import replace_atomically

_SCHEMA = pa.schema(
    {"smiles": pa.string(), "columns": pa.list_(pa.int32()), "values": pa.list_(pa.float32())}
)


def get_feature_cache_directory() -> Path:
    return get_cache_root() / "features"


def read_cached_vectors(block: str, requested_smiles: Collection[str]) -> dict[str, SparseVector]:
    vectors_by_smiles: dict[str, SparseVector] = {}
    smiles_by_key = {_build_key(block, smiles): smiles for smiles in requested_smiles}
    requested_keys = pa.array(list(smiles_by_key), pa.string())
    for path in _get_block_directory(block).glob("[!.]*.parquet"):
        try:
            parquet_file = pq.ParquetFile(path, page_checksum_verification=True)
            is_requested = pc.is_in(parquet_file.read(["smiles"])["smiles"], requested_keys)
            rows = (
                parquet_file.read().filter(is_requested)
                if pc.any(is_requested).as_py()
                else _SCHEMA.empty_table()
            )
        except (OSError, pa.ArrowException):
            continue  # the molecules of a corrupt file are recomputed
        vectors = zip(rows["columns"].to_numpy(), rows["values"].to_numpy(), strict=True)
        vectors_by_smiles |= zip(
            (smiles_by_key[key] for key in rows["smiles"].to_pylist()), vectors, strict=True
        )
    return vectors_by_smiles


def write_cached_vectors(block: str, vectors: Mapping[str, SparseVector]) -> None:
    if not vectors:
        return
    keys = [_build_key(block, smiles) for smiles in vectors]
    table = pa.table([keys, *zip(*vectors.values(), strict=True)], schema=_SCHEMA)
    path = _get_block_directory(block) / f"{uuid.uuid4().hex}.parquet"
    try:
        with replace_atomically(path) as temporary_path:
            pq.write_table(table, temporary_path, write_page_checksum=True)
    except OSError as error:
        message = (
            f"features are not cached in {get_feature_cache_directory()} ({error.strerror}); set QCFLOW_CACHE"
        )
        warnings.warn(message, stacklevel=1)


def _build_key(block: str, smiles: str) -> str:
    """Return the cache key of `smiles`.

    The suffix invalidates the xtb entries of macrocycles, chair rings and complexes that were computed
    without the extended conformer search. The entries of other molecules stay valid.
    """
    return (
        f"{smiles} extended"
        if block == "xtb" and needs_extended_search(parse_smiles_with_hydrogens(smiles))
        else smiles
    )


def _get_block_directory(block: str) -> Path:
    library_versions = f"rdkit{rdBase.rdkitVersion}" + (
        f"-tblite{version('tblite')}" if block == "xtb" else ""
    )
    return get_feature_cache_directory() / f"{block}-v{FEATURE_BLOCKS[block].version}-{library_versions}"
