"""Serialization of fitted models to JSON and arrays. Loading instantiates only `@serializable` classes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import csr_array

DataclassType = TypeVar("DataclassType", bound=type)


@dataclasses.dataclass(frozen=True)
class _ClassSchema:
    dataclass: type
    stored_name: str
    attribute_names: Mapping[str, str]  # by stored field name


_SCHEMAS_BY_NAME: dict[str, _ClassSchema] = {}
_SCHEMAS_BY_CLASS: dict[type, _ClassSchema] = {}
_MAX_INLINE_TEXT_LENGTH = 200


def serializable(stored_name: str, *, fields: Mapping[str, str]) -> Callable[[DataclassType], DataclassType]:
    """Register a dataclass for `model.json`. `fields` maps each stored field name to its attribute name.

    `stored_name` and the keys of `fields` belong to the model format and must not change.
    The class and its attributes can be renamed.
    """

    def register_class(dataclass: DataclassType) -> DataclassType:
        declared_names = sorted(field.name for field in dataclasses.fields(dataclass))
        mapped_names = sorted(fields.values())
        if mapped_names != declared_names:
            raise TypeError(
                f"fields maps to the attributes {mapped_names}, but {dataclass.__name__} has {declared_names}"
            )
        if stored_name in _SCHEMAS_BY_NAME:
            raise TypeError(f"stored_name {stored_name!r} is already registered")
        schema = _ClassSchema(dataclass, stored_name, dict(fields))
        _SCHEMAS_BY_NAME[stored_name] = schema
        _SCHEMAS_BY_CLASS[dataclass] = schema
        return dataclass

    return register_class


def serialize_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return a JSON-serializable form of `value`. Arrays and long strings are stored in `arrays`."""
    if schema := _SCHEMAS_BY_CLASS.get(type(value)):
        field_values = {
            key: serialize_value(getattr(value, name), arrays) for key, name in schema.attribute_names.items()
        }
        return {"class": schema.stored_name, "fields": field_values}
    if isinstance(value, csr_array):
        return {
            "sparse": serialize_value([value.data, value.indices, value.indptr], arrays),
            "shape": value.shape,
        }
    if isinstance(value, str) and len(value) > _MAX_INLINE_TEXT_LENGTH:
        return {"text": serialize_value(np.frombuffer(value.encode(), np.uint8), arrays)}
    if isinstance(value, np.ndarray):
        arrays[name := f"array_{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, dict):
        return {"mapping": {key: serialize_value(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [serialize_value(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def deserialize_value(description: Any, arrays: dict[str, np.ndarray]) -> Any:
    match description:
        case {"class": name, "fields": field_values}:
            schema = _SCHEMAS_BY_NAME[name]
            attributes = {
                schema.attribute_names[key]: deserialize_value(item, arrays)
                for key, item in field_values.items()
            }
            return schema.dataclass(**attributes)
        case {"sparse": csr_arrays, "shape": shape}:
            matrix = csr_array(tuple(deserialize_value(csr_arrays, arrays)), tuple(shape))
            matrix.check_format(full_check=True)  # Numba kernels use these indices without bounds checks
            return matrix
        case {"text": array}:
            return deserialize_value(array, arrays).tobytes().decode()
        case {"array": name}:
            return arrays[name]
        case {"mapping": items}:
            return {key: deserialize_value(item, arrays) for key, item in items.items()}
        case list():
            return [deserialize_value(item, arrays) for item in description]
    return description
