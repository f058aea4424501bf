"""A combinatorial library of molecules with synthetic labels."""

import itertools

import numpy as np
import pandas

from qcflow.molecules.identity import canonicalize_smiles

# SMILES fragments and their contributions to the synthetic labels.
SUBSTITUENTS = {"": 0, "N": 0.2, "CO": 0.1, "N#C": -0.05, "F": 0.03, "O=C": 0.06, "Cl": 0.01, "CN(C)": 0.25}
CORES = {"c1ccc(cc1)": 0.2, "c1ccc(s1)": 0.3, "c1ccc(o1)": 0.35, "c1ccc(nc1)": 0.25, "c1ccc([nH]1)": 0.4}
BRIDGES = {"": 0.05, "C=C": 0.02, "C#C": 0, "N=C": 0.15, "C(=O)": 0.1}
END_GROUPS = {"c1cccnc1": 0.04, "c1ccsc1": 0.08, "c1ccc2ccccc2c1": 0, "C": 0.12}


def build_library():
    """Return 800 distinct molecules in random order, with two noisy labels additive in their fragments."""
    rng = np.random.default_rng(0)
    rows = [
        {
            "smiles": canonicalize_smiles(substituent + core + bridge + end_group),
            "hole": SUBSTITUENTS[substituent] + CORES[core] + BRIDGES[bridge] + END_GROUPS[end_group],
            "level": -2 + 4 * SUBSTITUENTS[substituent] - 3 * END_GROUPS[end_group],
            "core": core,
        }
        for substituent, core, bridge, end_group in itertools.product(
            SUBSTITUENTS, CORES, BRIDGES, END_GROUPS
        )
    ]
    frame = pandas.DataFrame(rows).drop_duplicates("smiles").sample(frac=1, random_state=0, ignore_index=True)
    frame[["hole", "level"]] += rng.normal(size=(len(frame), 2)) * [0.01, 0.04]
    return frame
