"""Adds up the great-circle legs of a courier's round and logs the fuel that it needs."""

import logging
import sys
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

log = logging.getLogger("round")


@dataclass
class Stop:
    name: str
    lat: float
    lon: float

    def km_to(self, other):
        a, b, gap = np.radians([self.lat, other.lat, other.lon - self.lon])
        cosine = np.sin(a) * np.sin(b) + np.cos(a) * np.cos(b) * np.cos(gap)
        return 6371.0 * float(np.arccos(cosine))  # <- nan


def legs(stops):
    for here, there in pairwise(stops):
        yield there.name, here.km_to(there)


logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(levelname)s %(message)s")
stops = [
    Stop("depot", 51.45, -2.59),
    Stop("bakery", 51.38, -2.36),
    Stop("clinic", 51.24, -2.21),
    Stop("clinic pharmacy", 51.24, -2.21),
    Stop("school", 51.54, -2.41),
]
distances = dict(legs(stops))
log.info("%d legs planned", len(distances))
log.info("fuel needed: %.1f litres", 0.09 * sum(distances.values()))
