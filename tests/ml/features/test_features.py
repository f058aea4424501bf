from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rdkit import Chem, DataStructs
from rdkit.Chem import MACCSkeys

from qcflow import ml
from qcflow.errors import CalculationError, InputError
from qcflow.ml.features import compute, tight_binding
from qcflow.ml.features.blocks import NUMBERED_FEATURE_SETS, count_block_columns, parse_feature_set
from qcflow.ml.features.cache import get_feature_cache_directory, read_cached_vectors, write_cached_vectors
from qcflow.ml.features.compute import compute_features
from qcflow.ml.features.graph import MolecularGraph
from qcflow.ml.features.molecule import MORGAN_GENERATOR
from qcflow.ml.features.pi_model import PiModel
from qcflow.ml.features.table import list_block_columns
from qcflow.ml.utils.similarity import MinMaxSimilarity, compute_mean_tversky

GRAPH_BLOCKS = ("curated", "rdkit", "daylight", "maccs", "morgan", "pi", "environments")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QCFLOW_CACHE", str(tmp_path))


def compute_descriptors(smiles, block):
    names = list_block_columns([block])
    values = compute_features([smiles], [block], use_cache=False).to_dense_matrix(names)[0]
    return {name.partition(":")[2]: value for name, value in zip(names, values, strict=True)}


def test_feature_set_names_resolve_to_blocks():
    assert len({parse_feature_set(name) for name in NUMBERED_FEATURE_SETS}) == 15
    assert parse_feature_set("2.5") == ("rdkit", "daylight", "maccs", "morgan")
    assert parse_feature_set("xtb+4.1+curated") == ("curated", "rdkit", "xtb")
    assert count_block_columns("curated") == 13
    with pytest.raises(InputError, match=r"unknown features '5\.1'"):
        parse_feature_set("5.1")


def test_curated_descriptors_have_expected_values():
    counts = compute_descriptors("N#Cc1ccc(C2CCOC2)s1", "curated")
    assert counts.pop("molecular_weight") == pytest.approx(179.24, abs=0.01)
    assert list(counts.values()) == [12, 1, 7, 3, 1, 1, 1, 2, 5, 5, 1, 1]


@pytest.mark.parametrize("repulsion_scale", [0.0, 0.8])
def test_pi_model_reproduces_benzene_and_butadiene_bond_orders(repulsion_scale):
    benzene = PiModel(MolecularGraph(Chem.MolFromSmiles("c1ccccc1")), repulsion_scale)
    assert benzene.bond_order == pytest.approx(2 / 3, abs=0.03)
    butadiene = PiModel(MolecularGraph(Chem.MolFromSmiles("C=CC=C")), repulsion_scale)
    for charge in (1, -1):
        change = butadiene.compute_relaxed_change(charge)
        assert list(np.sign(change.bond_order)) == [-1, 1, -1]
        assert change.density.sum() == pytest.approx(1, abs=0.05)


def test_hole_strain_decreases_with_acene_length():
    acenes = ["c1ccc2ccccc2c1", "c1ccc2cc3ccccc3cc2c1", "c1ccc2cc3cc4cc5ccccc5cc4cc3cc2c1"]
    strains = [compute_descriptors(smiles, "pi")["ppp_relaxed_hole_strain"] for smiles in acenes]
    assert strains[0] > strains[1] > strains[2] > 0


@pytest.mark.parametrize(
    "smiles",
    [
        "C",
        "O",
        "B",
        "CCCC",
        "C#C",
        "O=C=O",
        "C=C=C=C",
        "CN=[N+]=[N-]",
        "[C-]#[N+]C",
        "CS(C)(=O)=O",
        "[He]",
        "CB(C)C",
        "C[Si](C)(C)C",
        "c1cc[te]c1",
        "O=[N+]([O-])c1ccccc1",
        "O=[Fe]",
        "[NH3+]CC(=O)[O-]",
    ],
)
def test_unusual_molecules_are_featurized_without_warnings(smiles, recwarn):
    features = compute_features([smiles], GRAPH_BLOCKS, use_cache=False)
    assert list(features.errors) == [""]
    assert np.isfinite(features.blocks["environments"].data).all()
    assert not np.isinf(features.to_dense_matrix(list_block_columns(["rdkit", "pi"]))).any()
    assert not recwarn.list


def test_equivalent_smiles_have_equal_features():
    first_features, second_features = ml.Featuriser().transform(["Nc1ccc(s1)C=O", "O=CC1=CC=C(N)S1"])
    np.testing.assert_array_equal(first_features, second_features)


def test_xtb_block_computes_four_point_lambda():
    values = compute_descriptors("c1ccc2ccccc2c1", "xtb")
    for carrier in ("hole", "electron"):
        assert 0.05 < values[f"{carrier}_lambda"] < 0.3
        assert values[f"{carrier}_ion_half"] == pytest.approx(values[f"{carrier}_neutral_half"], rel=0.2)
        assert 0.005 < values[f"{carrier}_largest_lengthening"] < 0.05
    assert values["hole_vertical_energy"] > values["electron_vertical_energy"]


def test_xtb_failure_is_reported_in_errors(monkeypatch):
    def raise_embedding_error(smiles):
        raise CalculationError("embedding", "no 3D structure")

    count_block_columns("xtb")  # caches the column names, which need a working xTB calculation
    monkeypatch.setattr(tight_binding, "compute_xtb_four_points", raise_embedding_error)
    features = compute_features(["CCO"], ["curated", "xtb"], use_cache=False)
    assert list(features.errors) == ["no xtb features: no 3D structure"]


def test_cached_features_are_not_recomputed(empty_cache, monkeypatch):
    first_features = compute_features(["CCO", "c1ccsc1", "CCO"], GRAPH_BLOCKS)
    tasks = []
    compute_batch = compute._compute_batch
    monkeypatch.setattr(compute, "_compute_batch", lambda batch: tasks.extend(batch) or compute_batch(batch))
    second_features = compute_features(["c1ccsc1", "CCN", "CCO"], GRAPH_BLOCKS)
    assert [smiles for smiles, _ in tasks] == ["CCN"]
    for block in GRAPH_BLOCKS:
        np.testing.assert_array_equal(
            first_features.blocks[block][[0, 1]].toarray(), second_features.blocks[block][[2, 0]].toarray()
        )


def test_corrupt_cache_file_is_ignored(empty_cache):
    expected = compute_features(["CCO"], ["curated"]).blocks["curated"].toarray()
    [file] = get_feature_cache_directory().rglob("*.parquet")
    file.write_bytes(file.read_bytes()[:100])
    np.testing.assert_array_equal(
        compute_features(["CCO"], ["curated"]).blocks["curated"].toarray(), expected
    )


def test_unwritable_cache_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QCFLOW_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="QCFLOW_CACHE"):
        assert len(compute_features(["CCO"], ["curated"])) == 1


def test_executor_preserves_row_order(library):
    smiles = list(library["smiles"][:450])
    with ThreadPoolExecutor(2) as executor:
        parallel_features = compute_features(smiles, ["morgan"], executor=executor, use_cache=False)
    assert (
        parallel_features.blocks["morgan"] != compute_features(smiles, ["morgan"]).blocks["morgan"]
    ).nnz == 0


def test_correlation_filter_keeps_first_column_of_correlated_pair():
    a, b = np.random.default_rng(0).normal(size=(2, 500))
    # Column 2 correlates with column 1 and is dropped. Column 3 correlates only with column 2, so it is kept.
    x = np.column_stack([np.ones(500), a, -a - 0.55 * b, a + 1.1 * b])
    assert list(ml.CorrelationFilter().fit(x).get_support()) == [False, True, False, True]
    assert ml.CorrelationFilter(1.0).fit_transform(x).shape == (500, 3)


def test_similarities_match_rdkit(library):
    smiles = list(library["smiles"][:12])
    blocks = compute_features(smiles, ["morgan", "maccs"]).blocks
    mols = [Chem.MolFromSmiles(text) for text in smiles]
    morgan = list(map(MORGAN_GENERATOR.GetFingerprint, mols))
    maccs = list(map(MACCSkeys.GenMACCSKeys, mols))
    tanimoto = [DataStructs.BulkTanimotoSimilarity(bits, morgan) for bits in morgan]
    assert MinMaxSimilarity(blocks["morgan"]).compute_similarity(blocks["morgan"]) == pytest.approx(
        np.array(tanimoto), abs=1e-6
    )
    tversky = np.mean(DataStructs.BulkTverskySimilarity(maccs[0], maccs[1:], 0.9, 0.2))
    assert compute_mean_tversky(blocks["maccs"], 0.9, 0.2)[0] == pytest.approx(tversky, abs=1e-6)


def test_xtb_features_cached_without_extended_search_are_ignored(empty_cache, monkeypatch):
    molecules = ["c1ccsc1", "[Li][O]c1cccc2cccnc12"]
    vector = (np.array([0]), np.array([1.0]))
    with monkeypatch.context() as patch:
        patch.setattr("qcflow.ml.features.cache.needs_extended_search", lambda mol: False)
        write_cached_vectors("xtb", dict.fromkeys(molecules, vector))
    assert list(read_cached_vectors("xtb", molecules)) == molecules[:1]
    write_cached_vectors("xtb", {molecules[1]: vector})
    assert set(read_cached_vectors("xtb", molecules)) == set(molecules)
