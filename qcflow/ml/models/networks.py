"""Graph convolution and graph attention networks, in PyTorch Geometric."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from rdkit import Chem
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_add_pool, global_mean_pool

from qcflow.ml.features.graph import MolecularGraph
from qcflow.ml.utils.parallel import get_thread_count

_ATOMIC_NUMBERS = (5, 6, 7, 8, 9, 14, 15, 16, 17, 34, 35, 53)
_ATTENTION_HEAD_COUNT = 4
_GRAPH_BATCH_SIZE = 64


class GraphNetworkModule(torch.nn.Module):
    def __init__(self, architecture: str, params: dict[str, Any], target_count: int) -> None:
        super().__init__()
        width = math.ceil(params["width"] / _ATTENTION_HEAD_COUNT) * _ATTENTION_HEAD_COUNT
        self.embedding = torch.nn.Linear(_build_graph_data("C").num_node_features, width)
        self.layers = torch.nn.ModuleList(
            GCNConv(width, width)
            if architecture == "gcn"
            else GATConv(width, width // _ATTENTION_HEAD_COUNT, _ATTENTION_HEAD_COUNT, edge_dim=4)
            for _ in range(params["layers"])
        )
        self.head = torch.nn.Sequential(
            torch.nn.Linear(2 * width, width), torch.nn.ReLU(), torch.nn.Linear(width, target_count)
        )

    def forward(self, batch: Data) -> torch.Tensor:
        node_features = self.embedding(batch.x)
        for layer in self.layers:
            edge_features = [batch.edge_attr] if isinstance(layer, GATConv) else []
            node_features = node_features + layer(node_features, batch.edge_index, *edge_features).relu()
        # Sum pooling encodes molecular size. It is divided by a typical heavy-atom count, 20.
        pooled_features = [
            global_mean_pool(node_features, batch.batch),
            global_add_pool(node_features, batch.batch) / 20,
        ]
        return self.head(torch.cat(pooled_features, dim=1))


def fit_network(
    architecture: str, smiles: Sequence[str], z: np.ndarray, params: dict[str, Any], seed: int
) -> dict[str, np.ndarray]:
    """Train one network for all targets, and return its weights. `z` is NaN for a missing label."""
    torch.set_num_threads(get_thread_count())
    graphs = [
        _build_graph_data(row_smiles, y=torch.tensor(row[None], dtype=torch.float32))
        for row_smiles, row in zip(smiles, z, strict=True)
    ]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = GraphNetworkModule(architecture, params, z.shape[1])
        loader = DataLoader(graphs, _GRAPH_BATCH_SIZE, shuffle=True)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=params["weight_decay"])
        step_count = params["epochs"] * len(loader)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, params["learning_rate"], total_steps=step_count
        )
        for _ in range(params["epochs"]):
            for batch in loader:
                is_labelled = batch.y.isfinite()
                optimiser.zero_grad()
                torch.nn.functional.huber_loss(network(batch)[is_labelled], batch.y[is_labelled]).backward()
                optimiser.step()
                scheduler.step()
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def apply_network(
    architecture: str,
    params: dict[str, Any],
    weights: dict[str, np.ndarray],
    target_count: int,
    smiles: Sequence[str],
) -> np.ndarray:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        network = GraphNetworkModule(architecture, params, target_count)
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return torch.cat(
            [network(batch) for batch in DataLoader(list(map(_build_graph_data, smiles)), _GRAPH_BATCH_SIZE)]
        ).numpy()


def _build_graph_data(smiles: str, y: torch.Tensor | None = None) -> Data:
    graph = MolecularGraph(Chem.MolFromSmiles(smiles))
    node_features = np.column_stack(
        [
            graph.atomic_numbers[:, None] == _ATOMIC_NUMBERS,
            graph.degrees[:, None] == (1, 2, 3, 4),
            graph.hydrogen_counts[:, None] == (0, 1, 2, 3),
            graph.ring_sizes[:, None] == (0, 5, 6),
            *(graph.sum_over_bonds(graph.bond_types == bond_type) for bond_type in (2, 3)),
            graph.is_aromatic,
            graph.formal_charges,
        ]
    )
    edge_index = np.array(
        [np.append(graph.begin_indices, graph.end_indices), np.append(graph.end_indices, graph.begin_indices)]
    )
    edge_features = np.tile(graph.bond_types, 2)[:, None] == (1, 2, 3, 4)
    return Data(
        torch.tensor(node_features).float(), torch.tensor(edge_index), torch.tensor(edge_features).float(), y
    )
