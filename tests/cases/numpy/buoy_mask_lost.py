"""Joins two buoys' masked records of wave height and estimates the mean wave energy."""

import numpy as np

DENSITY, GRAVITY = 1025.0, 9.81


class Buoy:
    def __init__(self, seed, offset):
        rng = np.random.default_rng(seed)
        self.variance = rng.gamma(2, 0.05, 48) - offset
        self.battery = np.where(rng.random(48) < 0.1, np.nan, rng.normal(12.4, 0.1, 48))  # <- harmless

    def voltage(self):
        return np.ma.masked_invalid(self.battery).mean()

    def heights(self):
        significant = 4 * np.sqrt(self.variance)  # <- nan
        return np.ma.masked_invalid(significant)


def main():
    buoys = {"north": Buoy(1, 0.0), "south": Buoy(2, 0.03)}
    for name, buoy in buoys.items():
        print(f"{name}: battery {buoy.voltage():.2f} V")
    records = [buoy.heights() for buoy in buoys.values()]
    print("highest waves:", [round(float(record.max()), 2) for record in records])
    heights = np.hstack([np.asarray(record) for record in records])
    print(f"mean energy: {np.mean(DENSITY * GRAVITY * heights**2 / 16):.0f} J/m2")


if __name__ == "__main__":
    main()
