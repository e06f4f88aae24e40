"""The `Example` and `SequenceExample` messages in a TFRecord file, without TensorFlow."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments, exact
from raydl.errors import ArgumentTypeError, DataError
from raydl.formats.options import ColumnTypes, Options

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_TEXT_TYPES = {pa.string().id, pa.large_string().id}
_NUMBER_TYPES = {pa.from_numpy_dtype(code).id for code in "?bBhHiIqQefd"}
_DTYPES = {"int64_list": np.int64, "float_list": np.float32}


def check_types(columns: ColumnTypes | None) -> None:
    for name, kind in (columns or {}).items():
        if kind is not None and not _is_supported(kind):
            raise ArgumentTypeError(
                f"columns[{name!r}] must be an Arrow number, string or binary type, or a list of "
                f"one, such as pyarrow.int64(); got {kind!r}."
            )


def parse(data: bytes, options: Options) -> dict[str, object]:
    message = _message_class().FromString(data)
    features, lists = message.context.feature, message.feature_lists.feature_list
    columns, fills, sample = options.columns, options.fill_null or {}, {}
    names = sorted({*features, *lists, *fills}) if columns is None else list(columns)
    if columns and options.filter is not None:
        names += [name for name in features if name not in columns and options.may_filter_on(name)]
    for name in names:
        if name in lists:
            values: Any = [_values(feature) for feature in lists[name].feature]
            shapes = {getattr(step, "shape", None) for step in values}
            values = np.stack(values) if len(shapes) == 1 and None not in shapes else values
        elif name in fills and not (name in features and len(_values(features[name]))):
            values = _as_feature(fills[name])
        elif name in features:
            values = _values(features[name])
        else:
            existing = arguments.listed(sorted([*features, *lists]), 40)
            raise DataError(f"it has no feature {name!r}, only {existing}")
        kind = columns.get(name) if columns else None
        try:
            sample[name] = values if kind is None else _as_type(values, kind)
        except (ArithmeticError, ValueError, TypeError) as error:
            raise DataError(f"feature {name!r} does not fit {kind}: {error}") from None
    return sample


def _as_feature(value: object) -> Any:
    if isinstance(value, str | bytes):
        return [value.encode() if isinstance(value, str) else value]
    return np.array([value], np.float32 if isinstance(value, float) else np.int64)


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind in _DTYPES:
        return np.array(getattr(feature, kind).value, _DTYPES[kind])
    return list(feature.bytes_list.value)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LIST_TYPES)


def _is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXT_TYPES


def _is_number(kind: pa.DataType) -> bool:
    return kind.id in _NUMBER_TYPES


def _is_supported(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _is_supported(kind.value_type)
    return _is_number(kind) or _is_text(kind) or kind in (pa.binary(), pa.large_binary())


def _as_type(values: Any, kind: pa.DataType) -> Any:
    if not _is_list(kind):
        if len(values) != 1:
            raise ValueError(f"it has {len(values)} values")
        return _as_items(values, kind)[0]
    item = kind.value_type
    if _is_list(item) and isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.reshape(-1, getattr(item, "list_size", 1))  # As boxes are stored: flat.
    if getattr(kind, "list_size", len(values)) != len(values):
        raise ValueError(f"it has {len(values)} values")
    if isinstance(values, np.ndarray):
        if _is_list(item):
            if getattr(item, "list_size", values.shape[1]) != values.shape[1]:
                raise ValueError(f"each step has {values.shape[1]} values")
            return _as_items(values, item.value_type)
        if values.ndim == 1 or values.shape[1] == 1:
            return _as_items(values.reshape(len(values)), item)
    if len(values) and not isinstance(values[0], bytes):
        return [_as_type(step, item) for step in values]
    return [] if _is_list(item) and not values else _as_items(values, item)


def _as_items(values: Any, kind: pa.DataType) -> Any:
    if isinstance(values, np.ndarray) != _is_number(kind) and len(values):
        raise TypeError(f"it holds {getattr(values, 'dtype', 'bytes')}")
    if not _is_number(kind):
        return list(map(bytes.decode, values)) if _is_text(kind) else list(values)
    cast = exact.astype(np.asarray(values), kind.to_pandas_dtype())
    if not pa.types.is_floating(kind) and not np.array_equal(cast, values):
        raise ValueError("its values would change")
    return cast


@cache
def _message_class() -> Any:
    """`SequenceExample`, whose first field is all that an `Example` has."""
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
