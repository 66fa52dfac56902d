"""The graph: the only thing passed from recording to diagnosis to rendering."""

from nandebug.graph.graph import Graph, load
from nandebug.graph.node import Evidence, LibraryCall, Node, Origin, Result, Site

__all__ = ["Evidence", "Graph", "LibraryCall", "Node", "Origin", "Result", "Site", "load"]
