"""The applicability domain of the donors and acceptors of a device table."""

from collections.abc import Sequence

from qcflow.ml.pairs.devices import Devices
from qcflow.ml.pairs.regressor import build_bit_matrix
from qcflow.ml.training.domain import ApplicabilityDomain, compute_min_similarity, compute_structure_profile
from qcflow.ml.utils.similarity import MinMaxSimilarity


def find_structural_violations(devices: Devices, side: str, smiles: Sequence[str]) -> list[list[str]]:
    """List the domain violations of each SMILES on `side`; none if the table has no structures for it."""
    structures = sorted(set(devices.rows[side]) - {""})
    if not structures or not smiles:
        return [[] for _ in smiles]
    morgan = build_bit_matrix(structures)
    profiles = [
        compute_structure_profile(train_smiles) for train_smiles in set(devices.rows[f"{side}_smiles"]) - {""}
    ]
    domain = ApplicabilityDomain.from_profiles(profiles, compute_min_similarity(morgan))
    similarities = MinMaxSimilarity(morgan).find_nearest(build_bit_matrix(smiles))[1]
    return [
        [
            f"{side} {violation}"
            for violation in domain.find_violations(compute_structure_profile(query_smiles), similarity)
        ]
        for query_smiles, similarity in zip(smiles, similarities, strict=True)
    ]
