"""Builds a power curve for each wind turbine, in threads, bridging the empty wind bins."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import interpolate, stats

EDGES = np.arange(0, 25.5, 0.5)
CENTRES = (EDGES[:-1] + EDGES[1:]) / 2


def yearly_megawatt_hours(seed):
    rng = np.random.default_rng(seed)
    wind = 8 * rng.weibull(2, 150)
    power = np.clip(1.4 * wind**3, 0, 2000) * rng.normal(1, 0.03, wind.size)
    binned = stats.binned_statistic(wind, power, "mean", bins=EDGES).statistic  # <- harmless
    seen = ~np.isnan(binned)
    curve = interpolate.PchipInterpolator(CENTRES[seen], binned[seen], extrapolate=False)
    kilowatts = curve(CENTRES)  # <- harmless
    hours = 8760 * np.diff(stats.weibull_min.cdf(EDGES, 2, scale=8))
    return np.nansum(kilowatts * hours) / 1000


def main():
    turbines = {"T1": 181, "T2": 182, "T3": 183}
    with ThreadPoolExecutor(max_workers=2) as pool:
        futures = {name: pool.submit(yearly_megawatt_hours, seed) for name, seed in turbines.items()}
    for name, future in futures.items():
        print(f"{name}: {future.result():.0f} MWh")


if __name__ == "__main__":
    main()
