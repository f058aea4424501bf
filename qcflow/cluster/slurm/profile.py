"""Cluster profiles: the resources to request from Slurm. No setting affects a result."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from qcflow.cluster.gpu_plan import GpuSharing, count_host_limited_workers
from qcflow.cluster.worker_plan import USABLE_MEMORY_FRACTION
from qcflow.recipe import ConfigSection
from qcflow.resources import Device, Resources
from qcflow.utils.toml import find_builtin_files, load_toml_model

# Slurm signals the controller this long before its time limit.
WALLTIME_WARNING_SECONDS = 300
_MIN_WALLTIME_MINUTES = 15
_MAX_RETRY_JOBS = 4
_MIN_MEMORY_GB = 0.5


def _check_walltime(text: str) -> str:
    # Slurm would read "4:00" as four minutes, so only unambiguous formats are accepted.
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):[0-5][0-9]", text)
    if not match:
        raise ValueError(f'must have the format "HH:MM:SS" or "DAYS-HH:MM:SS", not {text!r}')
    days, hours, minutes = (int(number or 0) for number in match.groups())
    if (days * 24 + hours) * 60 + minutes < _MIN_WALLTIME_MINUTES:
        raise ValueError(f"must be at least {_MIN_WALLTIME_MINUTES} minutes, not {text!r}")
    return text


def _check_directive(text: str) -> str:
    if not re.fullmatch(r"-[^\r\n]+", text):
        raise ValueError('must be one option of sbatch, such as "--qos=long"')
    if re.match(r"-J|--job-name", text):
        raise ValueError("jobs cannot be renamed, since qcflow finds them by their names")
    if re.match(r"-t|--time[= ]", text):
        raise ValueError("specify the time limit as walltime")
    return text


def _create_pattern_validator(pattern: str, expected_description: str) -> AfterValidator:
    def check_pattern(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {expected_description}")
        return text

    return AfterValidator(check_pattern)


Walltime = Annotated[str, AfterValidator(_check_walltime)]
SlurmName = Annotated[str, _create_pattern_validator(r"[\w.,:@+-]+", "a name without spaces or quotes")]
Directive = Annotated[str, AfterValidator(_check_directive)]
PoolName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_]{1,20}$")]
PositiveCount = Annotated[int, Field(ge=1, strict=True)]
Gigabytes = Annotated[float, Field(ge=_MIN_MEMORY_GB, le=100_000, strict=True)]


class JobRequest(ConfigSection):
    partition: SlurmName | None = None
    walltime: Walltime = "12:00:00"
    memory_gb: Gigabytes = 4
    sbatch: tuple[Directive, ...] = ()


class PoolRequest(JobRequest):
    """The worker jobs of one pool.

    `memory_gb` and `threads` are per worker. In a GPU pool they are per GPU, and its workers divide them.
    """

    device: Device = "cpu"
    gpu_type: SlurmName | None = None
    max_jobs: PositiveCount = 10
    workers_per_job: PositiveCount = 1
    threads: PositiveCount = 1
    min_atoms: Annotated[int, Field(ge=0, strict=True)] = 0
    retry_memory_gb: Gigabytes | None = None
    workers_per_gpu: PositiveCount | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.retry_memory_gb and self.retry_memory_gb <= self.memory_gb:
            raise ValueError(
                f"retry_memory_gb ({self.retry_memory_gb:g}) must be more than memory_gb ({self.memory_gb:g})"
            )
        if self.gpu_type and self.device != "gpu":
            raise ValueError('gpu_type needs device = "gpu"')
        if self.workers_per_gpu and self.device != "gpu":
            raise ValueError('workers_per_gpu needs device = "gpu"')
        if self.memory_gb < _MIN_MEMORY_GB * (self.workers_per_gpu or 1):
            raise ValueError(
                f"memory_gb ({self.memory_gb:g}) is divided among workers_per_gpu ({self.workers_per_gpu}), "
                f"and must leave each at least {_MIN_MEMORY_GB} GB"
            )
        return self

    @property
    def resources(self) -> Resources:
        return Resources(self.threads, int(1024 * self.memory_gb * USABLE_MEMORY_FRACTION), self.device)

    def get_slot_resources(self, workers_per_gpu: int) -> Resources:
        """Return the resources of one of the `workers_per_gpu` workers that divide `resources`."""
        thread_count = max(1, self.threads // workers_per_gpu)
        return Resources(thread_count, self.resources.memory_mb // workers_per_gpu, self.device)


class ClusterProfile(ConfigSection):
    account: SlurmName | None = None
    setup: tuple[str, ...] = ()
    interface: SlurmName | None = None
    poll_seconds: Annotated[float, Field(ge=1, le=3600, strict=True)] = 30
    controller: JobRequest = JobRequest()
    pools: dict[PoolName, PoolRequest]

    @model_validator(mode="after")
    def _check_min_atoms(self) -> Self:
        thresholds = [pool.min_atoms for pool in self.pools.values()]
        if 0 not in thresholds or len(set(thresholds)) < len(thresholds):
            raise ValueError(
                "one pool must be without min_atoms, and every other pool needs a distinct min_atoms"
            )
        return self

    def get_all_pools(self) -> dict[str, PoolRequest]:
        """Return the configured pools and their retry pools, which have `retry_memory_gb` per worker."""
        retry_pools = {
            get_retry_pool_name(name): pool.model_copy(
                update={
                    "memory_gb": pool.retry_memory_gb,
                    "workers_per_job": 1,
                    "workers_per_gpu": 1 if pool.device == "gpu" else None,
                    "max_jobs": min(pool.max_jobs, _MAX_RETRY_JOBS),
                }
            )
            for name, pool in self.pools.items()
            if pool.retry_memory_gb
        }
        return self.pools | retry_pools

    def plan_gpu_sharing(self, pool_name: str, atom_counts: Sequence[int], basis: str) -> GpuSharing:
        """Plan a pool's workers per GPU, from the atom counts of the molecules of all pools.

        The GPU's memory is unknown until a job starts, so the job applies that limit to each molecule.
        """
        pool = self.get_all_pools()[pool_name]
        if pool.device != "gpu":
            return GpuSharing()
        if pool.workers_per_gpu:
            return GpuSharing(pool.workers_per_gpu, is_user_specified=True)
        next_min_atoms = min(
            (other.min_atoms for other in self.pools.values() if other.min_atoms > pool.min_atoms),
            default=math.inf,
        )
        pool_atom_counts = [count for count in atom_counts if pool.min_atoms <= count < next_min_atoms]
        gpu_count = pool.max_jobs * pool.workers_per_job
        return GpuSharing(
            count_host_limited_workers(
                pool.threads, pool.resources.memory_mb, gpu_count, pool_atom_counts, basis
            )
        )


def get_retry_pool_name(pool_name: str) -> str:
    return f"{pool_name}.retry"


def find_builtin_profiles() -> dict[str, Path]:
    return find_builtin_files("slurm")


def load_profile(profile: str | Path) -> ClusterProfile:
    """Load a built-in profile by name, or a TOML file."""
    builtin_files = find_builtin_profiles()
    source = str(profile) if str(profile) in builtin_files else Path(profile).expanduser()
    return load_toml_model(
        ClusterProfile, source, builtin_files, label="cluster profile", model_error_key="pools"
    )
