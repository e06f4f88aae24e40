"""The `Example` and `SequenceExample` messages in a TFRecord file, without TensorFlow."""

from functools import cache
from typing import Any, NamedTuple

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


class _Type(NamedTuple):
    """An Arrow type's properties, which would take microseconds to ask for at every record."""

    arrow: pa.DataType
    item: "_Type | None"  # Of a list.
    size: int | None  # Of a list that has a fixed one.
    dtype: np.dtype | None  # Of a number.
    is_text: bool

    @classmethod
    def of(cls, kind: pa.DataType) -> "_Type":
        return cls(
            kind,
            cls.of(kind.value_type) if _is_list(kind) else None,
            getattr(kind, "list_size", None),
            np.dtype(kind.to_pandas_dtype()) if kind.id in _NUMBER_TYPES else None,
            kind.id in _TEXT_TYPES,
        )


class Parser:
    def __init__(self, options: Options) -> None:
        self._options = options
        stated = (options.columns or {}).items()
        self._types = {name: _Type.of(kind) for name, kind in stated if kind is not None}

    def __call__(self, data: bytes) -> dict[str, object]:
        message, options = _message_class().FromString(data), self._options
        features: Any = message.context.feature
        lists = message.feature_lists.feature_list if message.HasField("feature_lists") else {}
        columns, fills, sample = options.columns, options.fill_null or {}, {}
        names = sorted({*features, *lists, *fills}) if columns is None else list(columns)
        if columns and options.filter is not None:
            names += [n for n in features if n not in columns and options.may_filter_on(n)]
        for name in names:
            if name in lists:
                values: Any = [_values(feature) for feature in lists[name].feature]
                shapes = {getattr(step, "shape", None) for step in values}
                values = np.stack(values) if len(shapes) == 1 and None not in shapes else values
            else:
                values = _values(features[name]) if name in features else None
                if name in fills and (values is None or not len(values)):
                    values = _as_feature(fills[name])
            if values is None:
                existing = arguments.listed(sorted([*features, *lists]), 40)
                raise DataError(f"it has no feature {name!r}, only {existing}")
            if kind := self._types.get(name):
                try:
                    values = _as_type(values, kind)
                except (ArithmeticError, ValueError, TypeError) as error:
                    raise DataError(
                        f"feature {name!r} does not fit {kind.arrow}: {error}"
                    ) from None
            sample[name] = values
        return sample


def _as_feature(value: object) -> Any:
    if isinstance(value, str | bytes):
        return [value.encode() if isinstance(value, str) else value]
    return np.array([value], np.float32 if isinstance(value, float) else np.int64)


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind in _DTYPES:
        return np.array(getattr(feature, kind).value[:], _DTYPES[kind])
    return feature.bytes_list.value[:]  # A slice is a list, made at once.


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LIST_TYPES)


def _is_supported(kind: pa.DataType) -> bool:
    if _is_list(kind):
        return _is_supported(kind.value_type)
    return kind.id in _NUMBER_TYPES | _TEXT_TYPES or kind in (pa.binary(), pa.large_binary())


def _as_type(values: Any, kind: _Type) -> Any:
    if (item := kind.item) is None:
        if len(values) != 1:
            raise ValueError(f"it has {len(values)} values")
        return _as_items(values, kind)[0]
    if item.item and isinstance(values, np.ndarray) and values.ndim == 1:
        values = values.reshape(-1, 1 if item.size is None else item.size)  # Boxes are stored flat.
    if kind.size not in (None, len(values)):
        raise ValueError(f"it has {len(values)} values")
    if isinstance(values, np.ndarray):
        if item.item:
            if item.size not in (None, values.shape[1]):
                raise ValueError(f"each step has {values.shape[1]} values")
            return _as_items(values, item.item)
        if values.ndim == 1 or values.shape[1] == 1:
            return _as_items(values.reshape(len(values)), item)
    if len(values) and not isinstance(values[0], bytes):
        return [_as_type(step, item) for step in values]
    return [] if item.item and not values else _as_items(values, item)


def _as_items(values: Any, kind: _Type) -> Any:
    if isinstance(values, np.ndarray) == (kind.dtype is None) and len(values):
        raise TypeError(f"it holds {getattr(values, 'dtype', 'bytes')}")
    if kind.dtype is None:
        return list(map(bytes.decode, values)) if kind.is_text else list(values)
    if (array := np.asarray(values)).dtype == kind.dtype:
        return array
    cast = exact.astype(array, kind.dtype)
    if kind.dtype.kind != "f" and not np.array_equal(cast, values):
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
