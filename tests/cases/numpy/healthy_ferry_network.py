"""Ranks the harbours of a ferry network in which two islands are cut off from the rest."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

HARBOURS = ["Oban", "Mull", "Coll", "Tiree", "Barra", "Yell", "Unst"]
CROSSINGS = [(0, 1, 50), (0, 2, 160), (2, 3, 55), (3, 4, 165), (0, 4, 285), (5, 6, 10)]


def journey_minutes():
    start, end, minutes = np.array(CROSSINGS).T
    graph = sparse.coo_array((minutes.astype(float), (start, end)), shape=(7, 7)).tocsr()
    return csgraph.dijkstra(graph, directed=False)  # <- harmless


def closeness(minutes):
    with np.errstate(divide="ignore"):
        nearness = 60 / minutes  # <- harmless
    np.fill_diagonal(nearness, 0)
    return dict(zip(HARBOURS, nearness.sum(axis=1).tolist(), strict=True))


minutes = journey_minutes()
print("longest possible journey:", minutes[np.isfinite(minutes)].max(), "minutes")
for harbour, score in sorted(closeness(minutes).items(), key=lambda item: -item[1]):
    print(f"{harbour:6} {score:.3f}")
