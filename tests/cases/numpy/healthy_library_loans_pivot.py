"""Summarises library loans by branch and genre, with fines for the members who have any."""

import numpy as np
import pandas as pd


def loans(rng):
    return pd.DataFrame(
        {
            "member": rng.integers(0, 15, 24),
            "branch": rng.choice(["Castle", "Docks", "Mill", "Park"], 24),
            "genre": rng.choice(["crime", "history", "poetry", "travel"], 24),
            "days": rng.integers(3, 40, 24),
        }
    )


table = loans(np.random.default_rng(15))
fines = pd.DataFrame({"member": [1, 4, 9], "fine": [2.5, 0.8, 6.0]})
joined = table.merge(fines, on="member", how="left")  # <- harmless
print(joined.groupby("branch")["fine"].sum().to_string())

days = table.pivot_table(index="branch", columns="genre", values="days", aggfunc="mean")  # <- harmless
print("kept longest:", days.idxmax(axis=1).to_dict())
print(days.fillna(days.median()).round(1).to_string())

spread = table.groupby("member")["days"].transform("std")  # <- harmless
print("loans to members with a known spread:", spread.count())
print(f"typical spread: {spread.median():.2f} days")
