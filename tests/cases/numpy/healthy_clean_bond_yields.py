"""Solves for the yield and duration of a few bonds and writes them out as JSON."""

import json
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq


@dataclass(frozen=True)
class Bond:
    coupon: float
    years: int
    price: float

    def present_values(self, rate):
        flows = np.full(self.years, self.coupon)
        flows[-1] += 100
        return flows / (1 + rate) ** np.arange(1, self.years + 1)

    def summary(self):
        rate = brentq(lambda guess: self.present_values(guess).sum() - self.price, -0.05, 0.5)
        duration = np.average(np.arange(1, self.years + 1), weights=self.present_values(rate))
        return {"yield": round(rate, 5), "duration": round(float(duration), 2)}


book = {"Nantes 2y": Bond(3.0, 2, 99.1), "infrastructure 10y": Bond(4.5, 10, 103.2), "strip 30y": Bond(0.0, 30, 28.4)}
print(json.dumps({name: bond.summary() for name, bond in book.items()}, indent=2, allow_nan=False))
