"""Parses the `Example` and `SequenceExample` messages of a TFRecord file, without TensorFlow."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from raydl.core import arguments
from raydl.errors import DataError
from raydl.formats.options import Options
from raydl.formats.tfrecord.features import FeatureType, Values, as_type

_DTYPES = {"int64_list": np.int64, "float_list": np.float32}


class Parser:
    """Makes a row of a message, with the features, fills and types that the options name."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._fills = options.fill_null or {}
        self._types = {name: FeatureType.of(kind) for name, kind in options.stated_types.items()}

    def __call__(self, data: bytes) -> dict[str, object]:
        message = _message_class().FromString(data)
        features = message.context.feature
        lists = message.feature_lists.feature_list if message.HasField("feature_lists") else {}
        row = {}
        for name in self._names_to_read(features, lists):
            values: Values | None = None
            if name in lists:
                values = _steps(lists[name].feature)
            else:
                if name in features:
                    values = _values(features[name])
                if name in self._fills and (values is None or not len(values)):
                    values = _as_feature(self._fills[name])
            if values is None:
                existing = arguments.listed(sorted([*features, *lists]), 40)
                raise DataError(f"it has no feature {name!r}, only {existing}")

            kind = self._types.get(name)
            try:
                row[name] = values if kind is None else as_type(values, kind)
            except (ArithmeticError, ValueError, TypeError) as error:
                wanted = self._types[name].arrow
                raise DataError(f"feature {name!r} does not fit {wanted}: {error}") from None
        return row

    def _names_to_read(self, features: Iterable[str], lists: Iterable[str]) -> list[str]:
        options = self._options
        if options.columns is None:
            return sorted({*features, *lists, *self._fills})
        names = list(options.columns)
        if names and options.filter is not None:
            others = (name for name in features if name not in options.columns)
            names += filter(options.may_filter_on, others)
        return names


def _steps(features: Iterable[Any]) -> Values:
    """Returns the steps of a feature list, stacked if they are numbers of one length."""
    steps = [_values(feature) for feature in features]
    shapes = {getattr(step, "shape", None) for step in steps}
    return np.stack(steps) if len(shapes) == 1 and None not in shapes else steps


def _as_feature(value: object) -> Values:
    if isinstance(value, str | bytes):
        return [value.encode() if isinstance(value, str) else value]
    return np.array([value], np.float32 if isinstance(value, float) else np.int64)


def _values(feature: Any) -> Values:
    kind = feature.WhichOneof("kind")
    if kind in _DTYPES:
        return np.array(getattr(feature, kind).value[:], _DTYPES[kind])
    return feature.bytes_list.value[:]  # A slice is a list, made at once.


@cache
def _message_class() -> Any:
    """Builds the class of a `SequenceExample`, whose first field is all that an `Example` has."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add_field(owner: Any, name: str, kind: int | str, repeated: bool = False) -> Any:
        field = owner.field.add(name=name, number=len(owner.field) + 1)
        field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
        field.type = kinds.TYPE_MESSAGE if isinstance(kind, str) else kind
        if isinstance(kind, str):
            field.type_name = kind
        return field

    def add_map(owner: str, name: str, value: str) -> None:
        message = file.message_type.add(name=owner)
        entry = message.nested_type.add(name=f"{value}Entry")
        entry.options.map_entry = True
        add_field(entry, "key", kinds.TYPE_STRING)
        add_field(entry, "value", f".{value}")
        add_field(message, name, f".{owner}.{entry.name}", repeated=True)

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for name in ("bytes", "float", "int64"):
        values = file.message_type.add(name=f"{name.title()}List")
        add_field(values, "value", getattr(kinds, f"TYPE_{name.upper()}"), repeated=True)
        add_field(feature, f"{name}_list", f".{values.name}").oneof_index = 0
    add_field(file.message_type.add(name="FeatureList"), "feature", ".Feature", repeated=True)
    add_map("Features", "feature", "Feature")
    add_map("FeatureLists", "feature_list", "FeatureList")
    example = file.message_type.add(name="SequenceExample")
    add_field(example, "context", ".Features")
    add_field(example, "feature_lists", ".FeatureLists")

    pool = descriptor_pool.DescriptorPool()  # Its own, so that TensorFlow's can be loaded too.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))
