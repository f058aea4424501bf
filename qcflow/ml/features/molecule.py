"""The feature blocks that are computed from the molecular graph, with shared intermediate results."""

from functools import cached_property

import numpy as np
from rdkit import Chem
from rdkit.Chem import Descriptors, MACCSkeys, rdFingerprintGenerator, rdMolDescriptors

from qcflow.ml.features.frontier import SiteWeights, compute_level_descriptors
from qcflow.ml.features.graph import MolecularGraph
from qcflow.ml.features.pi_model import DensityChange, PiModel
from qcflow.recipe import CARRIER_CHARGES

FINGERPRINT_BIT_COUNT = 2048
MACCS_KEY_COUNT = 167
DAYLIGHT_GENERATOR = rdFingerprintGenerator.GetRDKitFPGenerator(fpSize=FINGERPRINT_BIT_COUNT)
MORGAN_GENERATOR = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=FINGERPRINT_BIT_COUNT)


# The `environments` block concatenates CHANNEL_COUNT weighted fingerprints of CHANNEL_WIDTH columns each.
CHANNEL_WIDTH = 2**16
CHANNEL_COUNT = 2 + 3 * len(CARRIER_CHARGES)
_MIN_ENVIRONMENT_WEIGHT = 0.002

SparseVector = tuple[np.ndarray, np.ndarray]  # the indices and values of the nonzero columns


class MoleculeFeatureBuilder:
    """Computes the feature blocks of one SMILES, reusing its graph and π models between blocks."""

    def __init__(self, smiles: str) -> None:
        self.smiles = smiles
        self.mol = Chem.MolFromSmiles(smiles)

    @cached_property
    def graph(self) -> MolecularGraph:
        return MolecularGraph(self.mol)

    @cached_property
    def site_weights(self) -> SiteWeights:
        return SiteWeights(self.graph)

    @cached_property
    def _pi_models(self) -> dict[str, PiModel]:
        # Two different models, since either may misorder nearly degenerate orbitals.
        return {"huckel": PiModel(self.graph, 0.0, is_planar=True), "ppp": PiModel(self.graph, 0.8)}

    @cached_property
    def _density_changes(self) -> dict[tuple[str, str, str], DensityChange]:
        changes: dict[tuple[str, str, str], DensityChange] = {}
        for carrier, charge in CARRIER_CHARGES.items():
            for name, model in self._pi_models.items():
                changes[name, "frozen", carrier] = model.compute_frozen_change(charge, 0.05)
                changes[name, "smeared", carrier] = model.compute_frozen_change(charge, 0.3)
            changes["ppp", "relaxed", carrier] = self._pi_models["ppp"].compute_relaxed_change(charge)
        return changes

    def compute_curated_descriptors(self) -> dict[str, float]:
        mol = self.mol
        hybridizations = [atom.GetHybridization() for atom in mol.GetAtoms()]
        aromatic_ring_count = rdMolDescriptors.CalcNumAromaticRings(mol)
        return {
            "molecular_weight": Descriptors.MolWt(mol),
            "heavy_atoms": mol.GetNumHeavyAtoms(),
            "rotatable_bonds": rdMolDescriptors.CalcNumRotatableBonds(mol),
            "conjugated_bonds": sum(bond.GetIsConjugated() for bond in mol.GetBonds()),
            "heteroatoms": rdMolDescriptors.CalcNumHeteroatoms(mol),
            "nitrogen_atoms": np.sum(self.graph.atomic_numbers == 7),
            "oxygen_atoms": np.sum(self.graph.atomic_numbers == 8),
            "sulfur_atoms": np.sum(self.graph.atomic_numbers == 16),
            "sp_atoms": hybridizations.count(Chem.HybridizationType.SP),
            "sp2_atoms": hybridizations.count(Chem.HybridizationType.SP2),
            "sp3_atoms": hybridizations.count(Chem.HybridizationType.SP3),
            "aromatic_rings": aromatic_ring_count,
            "non_aromatic_rings": rdMolDescriptors.CalcNumRings(mol) - aromatic_ring_count,
        }

    def compute_rdkit_descriptors(self) -> dict[str, float]:
        return dict(Descriptors.CalcMolDescriptors(self.mol, missingVal=np.nan))

    def compute_daylight_fingerprint(self) -> SparseVector:
        return _to_sparse_vector(DAYLIGHT_GENERATOR.GetFingerprint(self.mol).GetOnBits())

    def compute_maccs_keys(self) -> SparseVector:
        return _to_sparse_vector(MACCSkeys.GenMACCSKeys(self.mol).GetOnBits())

    def compute_morgan_fingerprint(self) -> SparseVector:
        return _to_sparse_vector(MORGAN_GENERATOR.GetFingerprint(self.mol).GetOnBits())

    def compute_pi_descriptors(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, model in self._pi_models.items():
            values |= compute_level_descriptors(model, name)
        for (name, variant, carrier), change in self._density_changes.items():
            values |= self.site_weights.compute_change_descriptors(change, f"{name}_{variant}_{carrier}")
        return values

    def compute_environment_fingerprint(self) -> SparseVector:
        """Count atom and bond environments, unweighted and weighted by each carrier's `DensityChange`."""
        graph = self.graph
        changes = self._density_changes
        channels = [(graph.environments[:3], np.ones(1)), (graph.bond_environments[:3], np.ones(1))]
        for carrier in CARRIER_CHARGES:
            density = (
                changes["ppp", "smeared", carrier].density + changes["huckel", "smeared", carrier].density
            )
            order_change = changes["ppp", "relaxed", carrier].bond_order
            channels += [
                (graph.environments, density / 2),
                (graph.bond_environments[:2], np.abs(order_change)),
                (self._classify_bonds(order_change > 0), np.abs(order_change)),
            ]
        columns = [
            channel * CHANNEL_WIDTH + (labels % CHANNEL_WIDTH).ravel()
            for channel, (labels, _) in enumerate(channels)
        ]
        weights = [np.broadcast_to(weight, labels.shape).ravel() for labels, weight in channels]
        unique_columns, inverse_indices = np.unique(np.concatenate(columns), return_inverse=True)
        weight_sums = np.bincount(inverse_indices, np.concatenate(weights))
        is_significant = weight_sums > _MIN_ENVIRONMENT_WEIGHT
        return unique_columns[is_significant], weight_sums[is_significant]

    def _classify_bonds(self, is_strengthened: np.ndarray) -> np.ndarray:
        """Label bonds by elements and binned π order. Two staggered binnings let close orders match."""
        graph = self.graph
        order_bins = np.floor(self._pi_models["ppp"].bond_order * 12 + [[12.0], [48.5]]).astype(int)
        element_products = graph.atomic_numbers[graph.begin_indices] * graph.atomic_numbers[graph.end_indices]
        return (element_products * 149 + order_bins * 2 + is_strengthened).astype(np.uint64)


def _to_sparse_vector(on_bits: list[int]) -> SparseVector:
    return np.array(on_bits, int), np.ones(len(on_bits))
