"""Requests, and saving and loading."""

from __future__ import annotations

import codecs
import json
import os
import stat
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any, TypeAlias

from . import _core
from ._core import CostModel, Document, Format, Mesh, Plan, TensorSpec
from ._files import write_atomically

Path: TypeAlias = str | os.PathLike[str]
Request: TypeAlias = Mapping[str, Any]
# What a file holds: each item is a document or the reason why it is none.
Items: TypeAlias = list[Document | Exception]


class Dump(Mapping[str, Any]):
    """The tables that a planner needs. It reads as its JSON does: dump["ops"][0]["strategies"]."""

    __module__ = "shardwise"

    def __init__(self, document: Document) -> None:
        self._document = document

    def to_json(self) -> str:
        """The text that `save` writes."""
        return self._document.serialize(Format.json).decode()

    @cached_property
    def _content(self) -> dict[str, Any]:
        return content(self._document)

    def __getitem__(self, key: str) -> Any:
        return self._content[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self._document.serialize(Format.binary),)

    def __repr__(self) -> str:
        strategies = sum(len(op["strategies"]) for op in self["ops"])
        return (
            f"<Dump of {len(self['calls']):,} calls: {len(self['ops']):,} ops, "
            f"{strategies:,} strategies, {len(self['layouts']):,} layouts>"
        )


def content(document: Document) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(document.serialize(Format.jsonl))
    return fields


def _plain(value: object) -> object:
    if isinstance(value, Mesh):
        fields = content(Document.of(value))
        return {key: fields[key] for key in fields if key not in ("format_version", "kind")}
    if isinstance(value, TensorSpec):
        return content(Document.of(value))["tensor"]
    if isinstance(value, CostModel):
        return {"latency": value.latency, "bandwidth": value.bandwidth}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type) or hasattr(value, "isalignedstruct"):
        return TensorSpec([], Mesh([1]), dtype=value).dtype  # type: ignore[arg-type]
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold {value!r} ({type(value).__name__})")


def json_text(value: object) -> str:
    """As json.dumps, but it also takes Shardwise's values and NumPy's."""
    return json.dumps(value, default=_plain)


def _checked(items: Items) -> list[Document]:
    documents = []
    for item in items:
        if isinstance(item, Exception):
            raise item
        documents.append(item)
    return documents


def _one(data: bytes) -> Document:
    return _checked(_core.DocumentReader(b"").read(data, True)[0])[0]


def _from_bytes(data: bytes) -> Any:
    return from_document(_one(data))


def _from_dict(fields: Request) -> Document:
    meshes: list[Mesh] = []
    crosses = fields.get("op") == "reshard"

    def visit(value: object) -> object:
        if not isinstance(value, TensorSpec):
            return _plain(value)
        meshes.append(value.mesh)
        tensor: Any = _plain(value)
        return tensor | {"mesh": _plain(value.mesh)} if crosses else tensor

    text = json.dumps(fields, default=visit)
    if meshes and fields.get("mesh") is None:
        text = json.dumps({**fields, "mesh": meshes[0]}, default=visit)
    document = _one(text.encode())
    if isinstance(plain := document.value(), Document):
        document = plain
    for mesh in () if crosses else set(meshes):
        if _plain(mesh) != content(document).get("mesh"):
            raise ValueError(
                f"an operand is on {mesh!r}, but the request is not; put all operands on one mesh"
            )
    return document


def to_document(value: object) -> Document:
    if isinstance(value, Dump):
        return value._document
    return _from_dict(value) if isinstance(value, Mapping) else Document.of(value)


def from_document(document: Document) -> Any:
    value = document.value()
    if not isinstance(value, Document):
        return value
    return Dump(value) if value.kind == "dump" else content(value)


def _check_size(size: int, name: Path) -> None:
    if size > (limit := _core.MAX_DOCUMENT_BYTES):
        raise ValueError(
            f"{os.fspath(name)}: the input is past the size limit of {limit >> 20} MiB; split it"
        )


def check_file_size(stream: IO[bytes], name: Path) -> None:
    """Refuses, unread, a file that is past the size limit."""
    status = os.fstat(stream.fileno())
    _check_size(status.st_size if stat.S_ISREG(status.st_mode) else 0, name)


def blocks_of(stream: IO[bytes], name: Path, size: int = 1 << 20) -> Iterator[bytes]:
    """The stream, `size` bytes at a time, with UTF-16 and UTF-32 as UTF-8."""
    read = partial(stream.read, size)
    first = read()
    blocks, encoding = chain([first], iter(read, b"")), json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        yield from blocks
        return
    try:
        yield from (text.encode() for text in codecs.iterdecode(blocks, encoding))
    except UnicodeDecodeError:
        problem = f"broken {encoding[:6].upper()}; save the file as UTF-8"
        raise ValueError(f"{os.fspath(name)}: {problem}") from None


def _read_whole(stream: IO[bytes], name: Path) -> tuple[Items, bool]:
    """The items, and whether they were an array. It reads no further than the size limit."""
    check_file_size(stream, name)
    data = bytearray()
    for block in blocks_of(stream, name):
        data += block
        _check_size(len(data), name)
    return _core.DocumentReader(os.fsencode(name)).read(bytes(data), True)


def format_for(path: Path, name: str | None) -> Format:
    if name is None:
        return _core.format_of(os.fsencode(path))
    if name not in Format.__members__:
        raise ValueError(f"unknown format {name!r}; use one of {', '.join(Format.__members__)}")
    return Format.__members__[name]


def is_page(path: Path) -> bool:
    return os.fsdecode(path).lower().endswith((".html", ".htm"))


def save(value: object, path: Path, *, format: str | None = None) -> None:
    """Writes a spec, mesh, request, Graph, Plan, Report, Dump, Cluster or Estimate, or a list.

    format is "json", "jsonl" or "binary". By default a name that ends in .jsonl gives one
    document a line, one that ends in .pb gives protobuf binary, and any other gives JSON. For a
    plan from autoshard, one that ends in .html gives its page, which `load` does not read. The
    file is replaced whole or not at all.
    """
    if format is None and is_page(path) and isinstance(value, Plan) and value.cluster:
        write_atomically(path, [_core.page(value).encode()])
        return
    if isinstance(value, list | tuple):
        document = Document.join([to_document(item) for item in value])
    else:
        document = to_document(value)
    write_atomically(path, [document.serialize(format_for(path, format))])


def load(path: Path) -> Any:
    """Reads what `save` or the command line wrote, or requests that people did.

    The content tells the format. A request comes back as a dict. An array, several documents,
    or a file named .jsonl gives a list.
    """
    with open(os.fspath(path), "rb") as stream:
        items, is_array = _read_whole(stream, path)
    values = [from_document(document) for document in _checked(items)]
    several = is_array or len(values) > 1 or format_for(path, None) == Format.jsonl
    return values if several else values[0]


def infer(request: Request) -> Plan:
    """Answers a request: a dict in the form of a request file.

    It may hold a Mesh, TensorSpecs and a CostModel in the place of their JSON.
    """
    if not isinstance(request, Mapping):
        raise TypeError(
            f"infer takes a request as a dict, not a {type(request).__name__}; "
            "for an op's name and its inputs, use infer_forward"
        )
    return to_document(request).plan()
