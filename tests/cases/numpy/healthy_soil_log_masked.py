"""Reads a soil survey with unmeasured samples and logs masked geometric means of its metals."""

import csv
import io
import logging
import sys

import numpy as np

SURVEY = """plot,lead,zinc,copper
A1,31.5,88.0,12.1
A2,NaN,102.5,0
B1,54.2,NaN,19.7
B2,0,75.1,15.3
C1,27.9,93.4,NaN
"""


def samples(text):
    for row in csv.DictReader(io.StringIO(text)):
        del row["plot"]
        yield {metal: float(value) for metal, value in row.items()}  # <- harmless


def geometric_mean(values):
    with np.errstate(divide="ignore"):
        logs = np.log(values)  # <- harmless
    usable = np.ma.masked_invalid(logs)
    return np.exp(usable.mean()), usable.count()


logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
rows = list(samples(SURVEY))
for metal in rows[0]:
    logging.getLogger("soil").info("%s: %.1f mg/kg from %d plots", metal, *geometric_mean([row[metal] for row in rows]))
