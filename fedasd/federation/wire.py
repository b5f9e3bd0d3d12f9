"""Serialisation of queries and replies as the content of Flower messages."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from hashlib import sha256
from typing import Any, cast, get_args, get_type_hints

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from fedasd.errors import RequestRejectedError
from fedasd.federation.fixedpoint import Shapes
from fedasd.federation.query import Query, QueryTypes

# Both are outside the range of Flower's codes, which indicate a lost message.
SITE_ERROR_CODE, RESUMABLE_SITE_ERROR_CODE = 1000, 1001


@dataclass(frozen=True)
class QueryHeader:
    """The context of a query. A site parses it before the parameters, and masks depend on it."""

    query: str  # the query's class name
    run: str  # the run id
    study: str  # the study's digest, since each site already has the study
    sites: int  # the number of sites in the federation


def pack_query(query: Query, header: QueryHeader) -> RecordDict:
    """Serialise `header` and the fields of `query` as JSON, with arrays as raw buffers."""
    buffers: dict[str, bytes] = {}
    parameters = json.dumps(_encode_fields(query, buffers), default=lambda number: number.item())
    record = {"header": json.dumps(vars(header)), "parameters": parameters, **buffers}
    return RecordDict({"query": ConfigRecord(record)})  # type: ignore[arg-type]


def unpack_header(content: RecordDict) -> QueryHeader:
    """Parse the header from the output of `pack_query`."""
    return QueryHeader(**json.loads(_get_query_record(content)["header"]))


def unpack_query(content: RecordDict, query_types: QueryTypes) -> Query:
    """Deserialise a query whose class is in `query_types`. Its arrays are read-only."""
    name, record = unpack_header(content).query, _get_query_record(content)
    if name not in query_types:
        raise RequestRejectedError("the query is not one that this study's analysis defines.")
    return _decode_fields(query_types[name], json.loads(record["parameters"]), record)


def hash_query(content: RecordDict) -> str:
    """Return the SHA-256 digest of a packed query's header, parameters and buffers."""
    digest = sha256()
    for name, value in sorted(_get_query_record(content).items()):
        data = value.encode() if isinstance(value, str) else value
        digest.update(f"{len(name)}:{name}{len(data)}:".encode())
        digest.update(data)
    return digest.hexdigest()


def count_array_bytes(content: RecordDict) -> int:
    """Return the total size of a packed query's array buffers."""
    record = _get_query_record(content)
    return sum(len(value) for value in record.values() if isinstance(value, bytes))


def pack_reply(shapes: Shapes, chunks: Iterable[np.ndarray]) -> RecordDict:
    """Serialise a reply as one record per chunk, since Flower sends one request per record."""
    records = {
        str(index): ConfigRecord({"sum": chunk.tobytes()}) for index, chunk in enumerate(chunks)
    }
    records["0"]["shapes"] = json.dumps(shapes)
    return RecordDict(records)  # type: ignore[arg-type]


def unpack_reply(content: RecordDict) -> tuple[str, list[np.ndarray]]:
    """Return a packed reply's shapes as JSON, and its int64 chunks."""
    records = cast(dict[str, dict[str, Any]], content)
    chunks = [np.frombuffer(records[str(index)]["sum"], "<i8") for index in range(len(records))]
    return records["0"]["shapes"], chunks


def pack_batch(contents: list[RecordDict]) -> RecordDict:
    """Join several contents into one, with records named INDEX/NAME. A single one is unchanged."""
    if len(contents) == 1:
        return contents[0]
    return RecordDict(
        {
            f"{index}/{name}": record
            for index, content in enumerate(contents)
            for name, record in content.items()
        }
    )


def unpack_batch(batch: RecordDict) -> list[RecordDict]:
    """Invert `pack_batch`. Flower does not preserve the order of records."""
    contents: defaultdict[int, RecordDict] = defaultdict(RecordDict)
    for key, record in batch.items():
        index, _, name = key.partition("/")
        if not (name and index.isdecimal()):
            return [batch]
        contents[int(index)][name] = record
    return [contents[index] for index in sorted(contents)] or [batch]


def _get_query_record(content: RecordDict) -> dict[str, Any]:
    return cast(dict[str, Any], content["query"])


def _encode_fields(instance: Any, buffers: dict[str, bytes]) -> dict[str, dict[str, Any]]:
    """Encode the fields of a dataclass `instance` for JSON, and add its arrays to `buffers`."""
    encoded: dict[str, dict[str, Any]] = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if isinstance(value, np.ndarray):
            key = str(len(buffers))
            buffers[key] = value.tobytes()
            encoded[field.name] = {"buffer": key, "dtype": value.dtype.str, "shape": value.shape}
        elif is_dataclass(value):
            encoded[field.name] = {"fields": _encode_fields(value, buffers)}
        else:
            encoded[field.name] = {"value": value}
    return encoded


def _decode_fields(cls: Any, encoded: dict[str, dict[str, Any]], buffers: dict[str, Any]) -> Any:
    """Invert `_encode_fields`. Nested types come from `cls`, never from the message."""
    values: dict[str, Any] = {}
    for name, item in encoded.items():
        if "buffer" in item:
            flat = np.frombuffer(buffers[item["buffer"]], item["dtype"])
            values[name] = flat.reshape(item["shape"])
        elif "fields" in item:
            values[name] = _decode_fields(_get_dataclass_type(cls, name), item["fields"], buffers)
        else:
            value = item["value"]
            values[name] = tuple(value) if isinstance(value, list) else value
    return cls(**values)


@cache
def _get_dataclass_type(cls: type, field_name: str) -> Any:
    """Return the dataclass in the annotation of a field of `cls`, which may be optional."""
    annotation = get_type_hints(cls)[field_name]
    return next(filter(is_dataclass, (annotation, *get_args(annotation))), None)
