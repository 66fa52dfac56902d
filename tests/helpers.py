import linecache

import nandebug


def findings(graph, **options):
    return nandebug.check(graph, **options).to_dict()["findings"]


def verdict(graph, **options):
    return nandebug.check(graph, **options).verdict


def source(origin):
    """The line that an origin, as JSON, points at."""
    return linecache.getline(origin["file"], origin["line"]).strip()


def culprit(graph, **options):
    """The origin of the only finding."""
    (finding,) = findings(graph, **options)
    return finding["nan"] or finding["inf"]
