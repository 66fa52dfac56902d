"""Writing and reading `.nangraph` files."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
import numpy as np

from nandebug.errors import GraphFileError
from nandebug.graph import schema
from nandebug.graph.node import Evidence, Node, Origin, Result, Site
from nandebug.graph.pools import PoolReader, PoolWriter, StoredValue, damage_reported
from nandebug.graph.recording import Recording
from nandebug.graph.values import dtype_named

MAX_JSON_BYTES = 2 << 30
# A larger file has each value checked when it is read, so that a pruned print reads none of them.
CHECKED_WHOLE_BYTES = 32 << 20


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        error.filename, error.filename2 = os.fspath(path), None
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_graph(graph: Recording, path: str | os.PathLike[str], values: bool) -> None:
    with replacing(path) as file, ZipFile(file, "w") as archive:
        archive.writestr("header.json", msgspec.json.encode(schema.Header(schema.FORMAT, schema.VERSION)))
        pools = PoolWriter(archive)
        saved = _saved_form(graph, pools if values else None)
        pools.close()
        archive.writestr("graph.json", msgspec.json.encode(saved), ZIP_DEFLATED, compresslevel=1)


def _saved_form(graph: Recording, pools: PoolWriter | None) -> schema.SavedGraph:
    sites: dict[Site, int] = {}
    origin_numbers = {origin: number for number, origin in enumerate(graph.origins)}
    by_id = {node.id: node for node in graph.nodes}
    dtype_name = cache(lambda number_type: number_type and np.dtype(number_type).name)

    def site_number(site: Site | None) -> int | None:
        return None if site is None else sites.setdefault(site, len(sites))

    def saved_node(node: Node) -> schema.SavedNode:
        saved = schema.SavedNode(
            node.id,
            node.op,
            tuple([operand.id for operand in node.operands]),
            node.shape,
            dtype_name(node.number_type),
            site_number(node.site),
            origins=tuple([origin_numbers[origin] for origin in node.origins]),
            inner=tuple([output.id for output in node.inner]),
            value=pools.add(node, by_id) if pools else None,
            **{field: getattr(node, field) for field in schema.NODE_FIELDS},
        )
        if not pools or not math.isfinite(saved.norm or 0):
            saved.norm = None
        if not pools:
            saved.params = None  # they may hold the program's numbers
        return saved

    def saved_origin(origin: Origin) -> schema.SavedOrigin:
        fields = {field: getattr(origin, field) for field in schema.ORIGIN_FIELDS}
        saved = schema.SavedOrigin(origin.node.id, origin.kind, origin.source, origin.index, origin.count, **fields)
        saved.inf = origin_numbers[origin.inf] if origin.inf else None
        saved.dropped_by = origin.dropped_by and (origin.dropped_by[0], site_number(origin.dropped_by[1]))
        if not pools:
            saved.evidence = [Evidence(e.name, e.count, e.traits, position=e.position) for e in origin.evidence]
            saved.run_up = None
        return saved

    nodes = [saved_node(node) for node in graph.nodes]
    origins = [saved_origin(origin) for origin in graph.origins]
    results = [schema.SavedResult(result.node.id, result.how, site_number(result.site)) for result in graph.results]
    return schema.SavedGraph(
        list(sites),
        nodes,
        origins,
        results,
        graph.unchecked,
        graph.complete,
        graph.notes,
        graph.ops,
        graph.rank,
        graph.ranks,
    )


def read_graph(path: str | os.PathLike[str], graph: Recording) -> None:
    with Path(path).open("rb") as file:
        if file.read(2) != b"PK":
            raise GraphFileError(f"{path} is not a nandebug graph")
    with damage_reported(path):
        archive = ZipFile(path)
        _check_header(archive, path)
        if archive.getinfo("graph.json").file_size > MAX_JSON_BYTES:
            raise GraphFileError(f"{path} holds more than {MAX_JSON_BYTES >> 30} GiB of JSON, which is the limit")
        if sum(member.file_size for member in archive.infolist()) < CHECKED_WHOLE_BYTES and (bad := archive.testzip()):
            raise ValueError(f"{bad} fails its checksum")
        saved = msgspec.json.decode(archive.read("graph.json"), type=schema.SavedGraph)
        try:
            _fill(graph, saved, PoolReader(archive, path))
        except LookupError as error:
            raise ValueError(f"it refers to something that it does not hold ({error})") from error


def _check_header(archive: ZipFile, path: object) -> None:
    if "header.json" not in archive.namelist():
        raise GraphFileError(f"{path} is not a nandebug graph")
    with archive.open("header.json") as member:
        header = msgspec.json.decode(member.read(4096), type=schema.Header)
    if header.format != schema.FORMAT:
        raise GraphFileError(f"{path} is not a nandebug graph")
    if header.version > schema.VERSION:
        raise GraphFileError(
            f"{path} is in a newer format (version {header.version}; this nandebug reads up to {schema.VERSION}): "
            "upgrade nandebug"
        )


def _fill(graph: Recording, saved: schema.SavedGraph, pools: PoolReader) -> None:
    sites: dict[int | None, Site | None] = {None: None, **dict(enumerate(saved.sites))}
    number_type = cache(lambda name: None if name is None else dtype_named(name).type)
    # Operands are looked up among the nodes already read, which rules out a cycle.
    nodes: dict[int, Node] = {}
    for item in saved.nodes:
        if graph.nodes and item.id <= graph.nodes[-1].id:
            raise ValueError(f"node {item.id} is out of order")
        operands = tuple([nodes[operand] for operand in item.operands])
        node = Node(item.id, item.op, operands, item.shape, number_type(item.dtype), sites[item.site])
        for field in schema.NODE_FIELDS:
            setattr(node, field, getattr(item, field))
        node.inner = tuple([nodes[output] for output in item.inner])
        if item.value is not None and node.dtype is not None:
            before = None if item.value.before is None else nodes[item.value.before]
            node.kept = StoredValue(pools, item.value, item.shape, node.dtype, before)
        nodes[item.id] = node
        graph.nodes.append(node)

    for entry in saved.origins:
        origin = Origin(nodes[entry.node], entry.kind, entry.source, entry.index, entry.count)
        for field in schema.ORIGIN_FIELDS:
            setattr(origin, field, getattr(entry, field))
        origin.inf = None if entry.inf is None else graph.origins[entry.inf]
        origin.dropped_by = entry.dropped_by and (entry.dropped_by[0], sites[entry.dropped_by[1]])
        graph.origins.append(origin)
    for item, node in zip(saved.nodes, graph.nodes, strict=True):
        if item.origins:
            node.origins = tuple(graph.origins[number] for number in item.origins)

    graph.results = [Result(nodes[result.node], result.how, sites[result.site]) for result in saved.results]
    graph.rank, graph.ranks = saved.rank, saved.ranks
    graph.unchecked, graph.complete, graph.notes, graph.ops = saved.unchecked, saved.complete, saved.notes, saved.ops
