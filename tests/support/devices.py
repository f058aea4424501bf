"""Synthetic solar cells, whose efficiency is a known function of their synthetic descriptors."""

import itertools

import numpy as np
import pandas
from rdkit import Chem
from rdkit.Chem.Crippen import MolLogP

LEVEL = "b3lypg/3-21g*"
DONORS = ["c1ccsc1", "c1ccoc1", "Cc1ccsc1", "COc1ccsc1"]
CORES = {"nitrile": "C=CC#N", "aldehyde": "C=CC=O", "nitro": "C=C[N+](=O)[O-]", "": "C=CCl"}
ACCEPTORS = {substituent + core: family for family, core in CORES.items() for substituent in ("", "C", "F")}


def build_descriptor_table(smiles):
    """Return a table of molecules with pseudo-random descriptors, seeded by each canonical SMILES."""
    rows = []
    for molecule_smiles in smiles:
        mol = Chem.MolFromSmiles(molecule_smiles)
        uniform_samples = np.random.default_rng(list(Chem.MolToSmiles(mol).encode())).uniform(size=5)
        row = {
            "smiles": molecule_smiles,
            "homo_ev": -5 - uniform_samples[0],
            "lumo_ev": -3 - uniform_samples[1],
            "sum_f": 1 + uniform_samples[2],
        }
        rows.append(
            row
            | {
                "lambda_h_ev": 0.2 + uniform_samples[3] / 5,
                "lambda_e_ev": 0.2 + uniform_samples[4] / 5,
                "logp": MolLogP(mol),
            }
        )
    return pandas.DataFrame(rows).assign(level_of_theory=LEVEL)


def compute_efficiency(donor_homo, acceptor_lumo):
    return 6 - 2 * (donor_homo + 5) + 4 * (acceptor_lumo + 3)


def build_device_table():
    donors, acceptors = (build_descriptor_table(smiles).to_dict("records") for smiles in (DONORS, ACCEPTORS))
    table = pandas.DataFrame(
        {"donor_id": f"D{DONORS.index(donor['smiles']) + 1}", "kind": ACCEPTORS[acceptor["smiles"]]}
        | {
            f"donor_{name}": donor[name]
            for name in ("smiles", "homo_ev", "lumo_ev", "lambda_h_ev", "sum_f", "logp")
        }
        | {
            f"acceptor_{name}": acceptor[name]
            for name in ("smiles", "lumo_ev", "lambda_e_ev", "sum_f", "logp")
        }
        for donor, acceptor in itertools.product(donors, acceptors)
    )
    noise = np.random.default_rng(0).normal(scale=0.02, size=len(table))
    pce = compute_efficiency(table["donor_homo_ev"], table["acceptor_lumo_ev"]) + noise
    return table.assign(PCE=pce, level_of_theory="B3LYP/3-21G(d)")
