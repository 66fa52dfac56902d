"""Converts a quarter's invoices to euros and reports the total beside the busiest office."""

import numpy as np
import pandas as pd

RATES = pd.DataFrame({"currency": ["EUR", "USD", "GBP"], "to_euro": [1.0, 0.92, 1.17]})


def invoices():
    rng = np.random.default_rng(2)
    return pd.DataFrame(
        {
            "office": ["Cork", "Cork", "Leeds", "Leeds", "Reno", "Reno", "Cork", "Leeds"],
            "month": [1, 2, 1, 3, 2, 3, 3, 3],
            "currency": ["EUR", "EUR", "GBP", "gbp", "USD", "USD", "EUR", "GBP"],
            "amount": rng.uniform(200, 4000, 8).round(2),
        }
    )


def busiest(table):
    counts = table.groupby(["office", "month"]).size().unstack()  # <- harmless
    return counts.fillna(0).min(axis=1).idxmax()


def total_in_euros(table):
    priced = table.merge(RATES, on="currency", how="left")  # <- nan
    return priced["amount"].dot(priced["to_euro"])


table = invoices()
print("busiest office in its slowest month:", busiest(table))
print(f"invoiced: {total_in_euros(table):,.2f} EUR")
