"""Integrates the level of a draining tank and works out the volume that it delivered."""

import numpy as np
from scipy.integrate import odeint, trapezoid


class Tank:
    def __init__(self, area, outlet):
        self.area = area
        self.outlet = outlet

    def outflow(self, level):
        return self.outlet * np.sqrt(2 * 9.81 * level)  # <- nan

    def slope(self, level, _time):
        return -self.outlet * np.sqrt(2 * 9.81 * np.maximum(level, 0)) / self.area

    def drain(self, start, times):
        return odeint(self.slope, [start], times, rtol=1e-5, atol=1e-6)[:, 0]


def main():
    tank = Tank(area=1.5, outlet=0.004)
    times = np.linspace(0, 300, 61)
    levels = tank.drain(2.0, times)
    print(f"level after a minute: {levels[12]:.3f} m")
    print(f"delivered: {trapezoid(tank.outflow(levels), times):.3f} m3")


if __name__ == "__main__":
    main()
