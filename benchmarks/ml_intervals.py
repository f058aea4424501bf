"""Coverage of `train --families` intervals on held-out families, and out-of-domain rates.

Usage: python benchmarks/ml_intervals.py TABLE FAMILY_COLUMN TARGET [TARGET ...]
"""

import sys

import pandas

from qcflow import ml


def predict_held_out(training_data: ml.Dataset, test_data: ml.Dataset) -> pandas.DataFrame:
    predictions = ml.predict(ml.train(training_data, quiet=True), list(test_data.smiles))
    return predictions.assign(**dict(zip(test_data.targets, test_data.y.T, strict=True)))


def print_coverage(title: str, predictions: pandas.DataFrame, targets: list[str]) -> None:
    for target in targets:
        rows = predictions.dropna(subset=target)
        low, high = rows[f"{target}_low"], rows[f"{target}_high"]
        coverage = rows[target].between(low, high).mean()
        print(
            f"{title}, {target}: {len(rows)} rows, coverage {coverage:.1%}, width {(high - low).mean():.3f}"
        )
    print(f"{title}: {(predictions['out_of_domain'] != '').mean():.1%} out of domain")


def main(table_path: str, family_column: str, *targets: str) -> None:
    data_by_family = ml.load_data(table_path, targets, families=family_column)
    data_by_molecule = ml.load_data(table_path, targets)
    for title, data, splitter, groups in (
        ("new family", data_by_family, ml.LeaveOneFamilyOut(), data_by_family.families),
        ("new molecule", data_by_molecule, ml.MoleculeKFold(), None),
    ):
        splits = splitter.split(data.smiles, groups=groups)
        fold_predictions = [
            predict_held_out(data[train_indices], data[test_indices])
            for train_indices, test_indices in splits
        ]
        print_coverage(title, pandas.concat(fold_predictions), list(targets))


if __name__ == "__main__":
    main(*sys.argv[1:])
