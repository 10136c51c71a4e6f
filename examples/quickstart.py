"""A robust regression with bootstrap intervals, and an adaptive curve with its picture."""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import stackloss

import jboot

plant = stackloss.load_pandas()
fit = jboot.lws(0, plant.exog, plant.endog)
print(fit.summary(confidence_level=0.90))

x = np.linspace(0, 1, 250)
truth = np.sin(5 * x) + 2.5 * np.exp(-(((x - 0.6) / 0.02) ** 2))
y = truth + 0.2 * np.random.default_rng(0).normal(size=len(x))
curve = jboot.kernel_regression(x, y)
single = jboot.kernel_regression(x, y, jboot.bandwidth.CrossValidation())
print(f"\n{curve.summary()}")

figure, (top, bottom) = plt.subplots(
    2, sharex=True, height_ratios=(3, 1), figsize=(8, 5), layout="constrained"
)
top.plot(x, single.fitted, color="C1", linewidth=1, label="one bandwidth, by cross-validation")
jboot.plot.curve(curve, ax=top, color="C0", label="a local bandwidth, with its 95% band")
top.set(xlabel="", title="Narrow windows at the peak, wide ones elsewhere")
bottom.plot(x, single.bandwidth_at(x), color="C1", linewidth=1)
bottom.plot(x, curve.bandwidth_at(x), color="C0")
bottom.set(xlabel="x", ylabel="bandwidth", ylim=(0, None))
figure.savefig("quickstart.png", dpi=100)
print("\nsaved quickstart.png")
