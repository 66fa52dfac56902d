"""Files of arrays, each read in pieces into a graph that has a node for every array and no values."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError

from nandebug.errors import ArrayFileError, UnreadableError
from nandebug.frameworks.stored import npy, safetensors
from nandebug.frameworks.stored.tally import Found
from nandebug.graph import Graph, Result, Site
from nandebug.graph.file import DAMAGE

Reader = Callable[[Path], Iterator[Found]]

_ZIP = b"PK\x03\x04"
# `torch.save` began its files with this number, pickled, before it wrote zips.
_OLD_TORCH = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def _read_checkpoint(path: Path) -> Iterator[Found]:
    try:
        from nandebug.frameworks.torch import checkpoint
    except ImportError as error:
        raise UnreadableError(f"{path} is a PyTorch checkpoint, which needs torch to be read: {error}") from error
    return checkpoint.read(path)


_BY_SUFFIX: dict[str, Reader] = {".npy": npy.read, ".npz": npy.read_zip, ".safetensors": safetensors.read}
_BY_SUFFIX[".pt"] = _read_checkpoint
# Other things have these names too, so only their contents can tell.
_SHARED_SUFFIXES = (".pth", ".ckpt", ".bin", ".tar")


def may_hold_arrays(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _BY_SUFFIX or (suffix in _SHARED_SUFFIXES and reader_for(path) is not None)


def reader_for(path: Path) -> Reader | None:
    """By its contents, and by its name if they are not recognised, so that the error is about the right format."""
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(npy.MAGIC):
        return npy.read
    if start[4:9] == b"\0\0\0\0{":
        return safetensors.read
    if start.startswith(b"\x80") and _OLD_TORCH in start:
        return _read_checkpoint
    if start.startswith(_ZIP):
        try:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        except DAMAGE:
            return _BY_SUFFIX.get(path.suffix.lower(), _read_checkpoint if path.suffix in _SHARED_SUFFIXES else None)
        if any(name.endswith("/data.pkl") for name in names):
            return _read_checkpoint
        if "header.json" in names:
            return None
        if all(name.endswith(".npy") for name in names):
            return npy.read_zip
    return _BY_SUFFIX.get(path.suffix.lower())


def graph_of_file(path: Path, reader: Reader) -> Graph:
    """Raises `ArrayFileError` if the file is damaged, and `UnreadableError` if it is sound but cannot be checked."""
    graph = Graph()
    try:
        for found in reader(path):
            if isinstance(found, str):
                graph.unchecked.append(found)
                continue
            site = Site(str(path).encode(errors="replace").decode(), 0, found.name)
            node = found.node(len(graph.nodes), site)
            graph.nodes.append(node)
            graph.origins += node.origins
            graph.results.append(Result(node, "saved", site))
    except ArrayFileError:
        raise
    except MemoryError as error:
        raise UnreadableError(f"{path} needs more memory than there is") from error
    except (*DAMAGE, SyntaxError, TokenError) as error:
        raise ArrayFileError(f"{path} is damaged: {error}") from error
    graph.ops, graph.complete = len(graph.nodes), not graph.unchecked
    return graph
