"""Tests dose against pain score at each trial site, in threads, and pools the evidence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import stats

DOSES = {"Aarhus": [5, 10, 20], "Bergen": [5, 20], "Cadiz": [10], "Derry": [5, 10, 20, 40]}


def enrol(rng, arms):
    dose = rng.choice(arms, 30).astype(float)
    pain = 7 - 0.08 * dose + rng.normal(0, 1, dose.size)
    pain[rng.choice(dose.size, 3, replace=False)] = np.nan  # <- harmless
    return dose, pain


def site_p_value(records):
    dose, pain = records
    returned = ~np.isnan(pain)
    return stats.spearmanr(dose[returned], pain[returned]).pvalue  # <- nan


def main():
    rng = np.random.default_rng(4)
    sites = [enrol(rng, arms) for arms in DOSES.values()]
    with ThreadPoolExecutor(max_workers=2) as pool:
        p_values = list(pool.map(site_p_value, sites))
    pooled = stats.combine_pvalues(p_values, method="fisher")
    print(f"{len(sites)} sites, pooled p = {pooled.pvalue:.3g}")


if __name__ == "__main__":
    main()
