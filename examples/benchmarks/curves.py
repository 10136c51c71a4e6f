"""Test curves on [0, 1], each with its noise level, data drawn from them, and R's fits."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from jboot.datasets import bimodal, sine

CURVES = {
    "sine": (sine, 0.1),
    "bimodal": (bimodal, 0.8),
    "spike": (lambda x: np.sin(8 * x - 4) + 2 * np.exp(-16 * (4 * x - 2) ** 2), 0.3),
    "doppler": (lambda x: np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.2)), 0.05),
    "line": (lambda x: 2 * x, 0.3),
    "flat": (lambda x: 0 * x, 1.0),
    "jump": (lambda x: np.sin(3 * x) + 1.0 * (x > 0.57), 0.2),
    "logistic": (lambda x: 1 / (1 + np.exp(-20 * (x - 0.4))), 0.15),
    "decay": (lambda x: np.exp(-5 * x) * np.cos(18 * x), 0.1),
    "cusp": (lambda x: np.sqrt(np.abs(x - 0.35)), 0.08),
    "parabola": (lambda x: 4 * x * (1 - x), 0.3),
    "growth": (lambda x: np.exp(4 * x) / 20, 0.25),
}
_BUMPS = ((0.15, 0.03, 1.0), (0.4, 0.015, 1.5), (0.47, 0.02, 0.8), (0.8, 0.06, 1.2))
CURVES |= {
    "heavisine": (lambda x: 4 * np.sin(4 * np.pi * x) - np.sign(x - 0.3) - np.sign(0.72 - x), 0.4),
    "bumps": (lambda x: sum(h * np.exp(-0.5 * ((x - m) / s) ** 2) for m, s, h in _BUMPS), 0.12),
    "fast sine": (lambda x: np.sin(14 * np.pi * x), 0.4),
    "log": (lambda x: np.log(x + 0.02), 0.2),
    "hinge": (lambda x: 3 * np.maximum(x - 0.6, 0), 0.1),
    "quiet cubic": (lambda x: 10 * x * (x - 0.4) * (x - 0.9), 0.02),
    "runge": (lambda x: 1 / (1 + 100 * (x - 0.5) ** 2), 0.1),
    "chirp": (lambda x: np.sin(22 * x**2), 0.25),
    "plateau": (lambda x: np.clip(6 * np.sin(np.pi * x) - 3, 0, 1.5), 0.2),
    "seasons": (lambda x: 3 * x + 0.5 * np.cos(8 * np.pi * x), 0.35),
}
POINTS = (np.arange(300) + 0.5) / 300


def draw(random, name, n, even=True, varying=False):
    """One data set. Varying noise grows fourfold from left to right."""
    curve, noise = CURVES[name]
    x = (np.arange(n) + 0.5) / n if even else np.sort(random.random(n))
    spread = noise * (0.4 + 1.2 * x if varying else 1)
    return x, curve(x) + spread * random.normal(size=n)


def fit_in_r(rscript, script, at, sets):
    """What an R script of this folder makes of each data set."""
    job = {
        "at": at.tolist(),
        "cores": os.cpu_count(),
        "sets": [{"x": x.tolist(), "y": y.tolist()} for x, y in sets],
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / name for name in ("job", "fits")]
        paths[0].write_text(json.dumps(job))
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(
            [rscript, Path(__file__).with_name(script), *paths], check=True, env=one_thread
        )
        return json.loads(paths[1].read_text().replace('"NA"', '"NaN"'))
