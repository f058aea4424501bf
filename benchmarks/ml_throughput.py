"""The speed and peak memory of `predict` in one process, for a list repeated to each length.

Predictions use no cache, and a duplicate row is recomputed unless it is in the same batch of 256 rows.
Start-up and loading the model are included.
"""

import argparse
import itertools
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def measure_throughput(model_directory: Path, list_path: Path, row_count: int) -> str:
    start_time = time.monotonic()
    # Imported here, so that the start-up time is measured.
    from qcflow import ml
    from qcflow.molecules.reading import read_rows

    smiles_list = [row.smiles for row in read_rows(list_path)]
    with tempfile.TemporaryDirectory() as work_directory:
        input_path = Path(work_directory, "list.csv")
        with input_path.open("w") as file:
            file.write("id,smiles\n")
            file.writelines(
                f"{index},{smiles}\n" for index, smiles in zip(range(row_count), itertools.cycle(smiles_list))
            )
        written_count, failed_count = ml.predict_to_csv(
            model_directory, input_path, Path(work_directory, "out.csv"), quiet=True
        )
    cpu_seconds = time.process_time()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{written_count:,} rows ({failed_count} rejected): {time.monotonic() - start_time:.0f} s, "
        f"{cpu_seconds:.0f} s of CPU, {written_count / cpu_seconds:.0f} per CPU second, {peak_mb:.0f} MB peak"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("molecules", type=Path, metavar="MOLECULES")
    parser.add_argument("rows", type=int, nargs="+")
    options = parser.parse_args()
    for row_count in options.rows:
        # One process per row count, since the peak RSS cannot be reset.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(
                pool.submit(measure_throughput, options.model, options.molecules, row_count).result(),
                flush=True,
            )
