"""The registry of feature blocks, and the named feature sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from rdkit import rdBase

from qcflow.errors import InputError
from qcflow.ml.features.molecule import (
    CHANNEL_COUNT,
    CHANNEL_WIDTH,
    FINGERPRINT_BIT_COUNT,
    MACCS_KEY_COUNT,
    MoleculeFeatureBuilder,
    SparseVector,
)
from qcflow.ml.features.tight_binding import compute_xtb_descriptors

# Some RDKit descriptors grow factorially, and would overflow float32 or a variance.
_MAX_DESCRIPTOR_MAGNITUDE = 1e12


@dataclass(frozen=True)
class FeatureBlock:
    """Named descriptors, or a fingerprint of `bit_count` numbered columns.

    Increment `version` whenever the values change: it keys the cache, and older models are then rejected.
    """

    compute_values: Callable[[MoleculeFeatureBuilder], dict[str, float] | SparseVector]
    bit_count: int | None = None
    version: int = 1

    def compute_vector(self, molecule: MoleculeFeatureBuilder) -> SparseVector:
        with rdBase.BlockLogs():
            result = self.compute_values(molecule)
        if isinstance(result, dict):
            values = np.clip(
                np.array(list(result.values()), float), -_MAX_DESCRIPTOR_MAGNITUDE, _MAX_DESCRIPTOR_MAGNITUDE
            )
            # Zero the rounding noise in values that vanish by symmetry, or a model would fit it. NaN is kept.
            columns = np.flatnonzero(~(np.abs(values) < 1e-9))
            result = columns, values[columns]
        return result[0].astype(np.int32), result[1].astype(np.float32)


FEATURE_BLOCKS = {
    "curated": FeatureBlock(MoleculeFeatureBuilder.compute_curated_descriptors),
    "rdkit": FeatureBlock(MoleculeFeatureBuilder.compute_rdkit_descriptors),
    "daylight": FeatureBlock(MoleculeFeatureBuilder.compute_daylight_fingerprint, FINGERPRINT_BIT_COUNT),
    "maccs": FeatureBlock(MoleculeFeatureBuilder.compute_maccs_keys, MACCS_KEY_COUNT),
    "morgan": FeatureBlock(MoleculeFeatureBuilder.compute_morgan_fingerprint, FINGERPRINT_BIT_COUNT),
    "pi": FeatureBlock(MoleculeFeatureBuilder.compute_pi_descriptors),
    "xtb": FeatureBlock(compute_xtb_descriptors),
    "environments": FeatureBlock(
        MoleculeFeatureBuilder.compute_environment_fingerprint, CHANNEL_COUNT * CHANNEL_WIDTH
    ),
}
_FINGERPRINT_BLOCKS = ("daylight", "maccs", "morgan")
NUMBERED_FEATURE_SETS = {
    "1.1": ("curated",),
    "1.2": ("curated", "daylight"),
    "1.3": ("curated", "maccs"),
    "1.4": ("curated", "morgan"),
    "1.5": ("curated", *_FINGERPRINT_BLOCKS),
    "2.1": ("rdkit",),
    "2.2": ("rdkit", "daylight"),
    "2.3": ("rdkit", "maccs"),
    "2.4": ("rdkit", "morgan"),
    "2.5": ("rdkit", *_FINGERPRINT_BLOCKS),
    "3.1": ("daylight",),
    "3.2": ("maccs",),
    "3.3": ("morgan",),
    "3.4": _FINGERPRINT_BLOCKS,
    "4.1": ("curated", "rdkit"),
}
# Only the default model's kernel uses `environments`; `ModelConfig.required_blocks` adds that block.
_BLOCKS_BY_FEATURE_SET = (
    {"default": ("curated", "morgan", "pi")}
    | NUMBERED_FEATURE_SETS
    | {name: (name,) for name in FEATURE_BLOCKS if name != "environments"}
)


def parse_feature_set(feature_set: str) -> tuple[str, ...]:
    """Return the block names in `feature_set`: set or block names joined by `+`, as in `default+xtb`."""
    selected_blocks: set[str] = set()
    for term in str(feature_set).lower().split("+"):
        if term.strip() not in _BLOCKS_BY_FEATURE_SET:
            raise InputError(
                f"unknown features '{term}'; choose from {', '.join(_BLOCKS_BY_FEATURE_SET)}, joined by +"
            )
        selected_blocks.update(_BLOCKS_BY_FEATURE_SET[term.strip()])
    return tuple(name for name in FEATURE_BLOCKS if name in selected_blocks)


@cache
def count_block_columns(block: str) -> int:
    return FEATURE_BLOCKS[block].bit_count or len(get_column_names(block))


@cache
def get_column_names(block: str) -> tuple[str, ...]:
    """Return the column names as `block:name`. Models store them, as RDKit's list varies by release."""
    bit_count = FEATURE_BLOCKS[block].bit_count
    names = (
        range(bit_count) if bit_count else FEATURE_BLOCKS[block].compute_values(MoleculeFeatureBuilder("C=O"))
    )
    return tuple(f"{block}:{name}" for name in names)
