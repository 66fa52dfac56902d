"""A table of temperatures with one empty cell."""

import sys

import numpy as np

import nandebug

lines = ["18.2,19.0,17.5", "18.9,,17.1", "19.4,20.2,18.0"]

with nandebug.record() as graph:
    readings = np.genfromtxt(lines, delimiter=",")
    anomalies = readings - readings.mean(axis=0)
    worst = np.abs(anomalies).max()

graph.save(sys.argv[1])
