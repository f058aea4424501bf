"""A local worker process: `python -m qcflow.cluster.dask_runtime.worker [MODULE...]`.

It imports the modules while the scheduler is starting, and then reads the address and credentials from
standard input, which other users cannot read.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

from qcflow.cluster.processes.watchdog import enable_watchdog


def main(preload_modules: list[str]) -> None:
    enable_watchdog()
    # Imports create little garbage, but many objects that the collector would traverse.
    gc.disable()
    import asyncio

    from qcflow.cluster.dask_runtime.config import PrivateWorker, apply_dask_settings, silence_dask_logs
    from qcflow.cluster.dask_runtime.tls import Credentials

    for module in preload_modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()

    async def run_worker(address: str, certificate: str, key: str) -> None:
        security = Credentials(certificate, key).to_security()
        worker = await PrivateWorker(
            address, host="127.0.0.1", protocol="tls", security=security, nthreads=1, memory_limit=0
        )
        await worker.finished()
        os._exit(1)  # a normal exit would wait for the running calculation

    with apply_dask_settings(Path(os.environ["TMPDIR"])), silence_dask_logs():
        asyncio.run(run_worker(**json.loads(sys.stdin.readline())))


if __name__ == "__main__":
    main(sys.argv[1:])
