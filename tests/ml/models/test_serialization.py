from dataclasses import dataclass

import pytest

from qcflow.ml.models.serialization import deserialize_value, serializable, serialize_value


def test_stored_names_are_independent_of_python_names():
    @serializable("StoredName", fields={"stored_field": "attribute"})
    @dataclass
    class RenamedClass:
        attribute: int

    description = {"class": "StoredName", "fields": {"stored_field": 3}}
    assert serialize_value(RenamedClass(3), {}) == description
    assert deserialize_value(description, {}) == RenamedClass(3)


@dataclass
class Point:
    x: float
    y: float


@pytest.mark.parametrize(
    "fields",
    [{"x": "x"}, {"x": "x", "y": "z"}, {"x": "x", "y": "y", "z": "z"}, {"x": "x", "y": "y", "z": "y"}],
)
def test_fields_must_match_dataclass(fields):
    with pytest.raises(TypeError, match=r"Point has \['x', 'y'\]"):
        serializable("Point", fields=fields)(Point)


def test_stored_name_must_be_unique():
    with pytest.raises(TypeError, match="'Warp' is already registered"):
        serializable("Warp", fields={"x": "x", "y": "y"})(Point)
