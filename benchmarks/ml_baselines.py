"""Check that the default model outperforms the linear and mean baselines on DFT labels.

DATA contains ocelot.csv: the OCELOT chromophores of Bhat et al., Chem. Sci. 2023, doi:10.1039/d2sc04676h.
The exit status is 1 unless, for each target, the default model's MAE is below that of the linear baseline
and below 85% of that of the mean baseline.
"""

import argparse
from pathlib import Path

import pandas

from qcflow import ml

TARGETS = ["lambda_h_ev", "lambda_e_ev"]
ROW_STRIDE = 20
MAX_MAE_RATIOS = {"linear baseline": 1.0, "mean baseline": 0.85}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    table = pandas.read_csv(parser.parse_args().data_directory / "ocelot.csv")
    scores = ml.train(table[::ROW_STRIDE], TARGETS, refit=False).scores
    mae = scores.pivot(index="target", columns="model", values="mae")
    print(mae.round(4).to_string())
    for baseline, max_ratio in MAX_MAE_RATIOS.items():
        if not (mae["default"] < max_ratio * mae[baseline]).all():
            raise SystemExit(f"The default model's MAE is not below {max_ratio:g} times the {baseline}'s.")


if __name__ == "__main__":
    main()
