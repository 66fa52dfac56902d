"""Fits a generalised Pareto tail to flood peaks; impossible parameters cost infinity."""

import numpy as np
from scipy import optimize, stats


class TailModel:
    def __init__(self, excesses):
        self.excesses = excesses
        self.rejected = 0

    def cost(self, parameters):
        shape, log_scale = parameters
        log_density = stats.genpareto.logpdf(self.excesses, shape, scale=np.exp(log_scale))  # <- harmless
        total = -log_density.sum()
        self.rejected += int(total > 1e9)
        return min(total, 1e9)

    def fit(self):
        found = optimize.minimize(self.cost, [0.3, 1.0], method="Nelder-Mead", options={"xatol": 1e-3})
        return found.x[0], np.exp(found.x[1])


def main():
    model = TailModel(stats.genpareto.rvs(-0.4, scale=2.0, size=120, random_state=12))
    shape, scale = model.fit()
    print(f"shape {shape:.2f}, scale {scale:.2f}, impossible trials {model.rejected}")
    print(f"one flood in a hundred tops the bank by {stats.genpareto.isf(0.01, shape, scale=scale):.2f} m")


if __name__ == "__main__":
    main()
