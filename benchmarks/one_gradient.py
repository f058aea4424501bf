"""The qcflow subprocess of large.py: one neutral energy and gradient, from the default initial guess.

python one_gradient.py START.xyz THREADS MEMORY_MB
"""

import json
import resource
import sys

import ase.io

from qcflow.engines.registry import make_engine
from qcflow.recipe import Recipe
from qcflow.resources import Resources
from qcflow.units import BOHR_ANGSTROM

if __name__ == "__main__":
    atoms = ase.io.read(sys.argv[1])
    resources = Resources(threads=int(sys.argv[2]), memory_mb=int(sys.argv[3]))
    engine = make_engine(atoms.numbers, Recipe(), resources)
    scf_result = engine.run_scf(atoms.positions / BOHR_ANGSTROM)
    gradient = engine.compute_gradient(scf_result).tolist()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps({"energy": scf_result.energy, "gradient": gradient, "peak_mb": peak_mb}))
