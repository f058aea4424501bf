import pytest

from qcflow.cluster.hardware import Hardware
from qcflow.cluster.worker_plan import plan_workers
from qcflow.errors import InputError


@pytest.mark.parametrize(
    ("total_mb", "atom_counts", "options", "expected"),
    [
        (64000, [20] * 100, {}, (16, 1)),
        (64000, [20] * 4, {}, (4, 4)),
        (10000, [20] * 100, {}, (4, 4)),
        (16000, [70] * 100, {}, (4, 4)),
        (64000, [20] * 5000 + [200], {}, (16, 1)),
        (1000, [200] * 3, {}, (1, 16)),
        (64000, [20] * 100, {"thread_count": 4}, (4, 4)),
        (64000, [20] * 2, {"worker_count": 8}, (2, 8)),
        (64000, [], {"worker_count": 32}, (32, 1)),
    ],
)
def test_worker_plan_for_sixteen_cores(total_mb, atom_counts, options, expected):
    plan = plan_workers(Hardware(16, total_mb), atom_counts, **options)
    assert (plan.worker_count, plan.resources.threads) == expected
    assert plan.worker_count * plan.resources.memory_mb <= total_mb


def test_zero_workers_raises_input_error():
    with pytest.raises(InputError, match="workers"):
        plan_workers(Hardware(4, 8000), worker_count=0)
