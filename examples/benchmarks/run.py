"""jboot beside its peers on the same data: first call, warm time, peak memory and quality.

Every contender runs in a fresh process. A peer that is not installed is reported as missing.
R needs robustbase, MASS, boot, lokern, KernSmooth and jsonlite.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
AT = (np.arange(300) + 0.5) / 300
random = np.random.default_rng(0)


def regression(n, p):
    X = random.normal(size=(n, p - 1))
    return np.c_[np.where(np.arange(n) % 5, 1, -1) * (1 + X.sum(axis=1)) + random.normal(size=n), X]


def curves(x, count=1, noise=0.3):
    return np.c_[x, np.sin(4 * np.pi * x)[:, None] + noise * random.normal(size=(len(x), count))]


def objective(data, coef):
    squares = np.sort((data[:, 0] - coef[0] - data[:, 1:] @ coef[1:]) ** 2)
    return f"LTS objective {squares[: (sum(data.shape) + 1) // 2].sum():.6g}"


def width(_, ends):
    return f"width {np.diff(ends.reshape(2, -1), axis=0).mean():.3g}"


def squared_error(data, fits):
    at = AT if len(fits) % 300 == 0 else data[:, 0]
    return f"squared error {np.mean((fits.reshape(-1, len(at)) - np.sin(4 * np.pi * at)) ** 2):.3g}"


def jobs(quick):
    """Title, data, quality and contenders. A contender is a label and its command's words."""
    for n, p in [(100, 5)] + [(10_000, 10)] * (not quick):
        ours = {f"jboot {name}": ["jboot_fit_bootstrap", name] for name in ("lts", "lws")}
        yield (
            f"fit and bootstrap, n={n:,}, p={p}",
            regression(n, p),
            width,
            ours | {"boot + ltsReg": ["R", "boot"]},
        )
    sizes = [
        (37, 3),
        (100, 5),
        (130, 4),
        (1000, 5),
        (1000, 20),
        (1025, 50),
        (10_000, 10),
        (30_011, 3),
    ]
    for n, p in sizes + [(100_000, 10), (1_000_000, 5)] * (not quick):
        contenders = {f"jboot {name}": ["jboot_fit", name] for name in ("lts", "lws")}
        contenders |= {name: ["R", name] for name in ["ltsReg"] + ["lqs"] * (n < 100_000)}
        yield f"one fit, n={n:,}, p={p}", regression(n, p), objective, contenders

    contenders = {
        "jboot B=100": ["jboot_kim", "100"],
        "jboot exact": ["jboot_kim", "exact"],
        "NumPy B=100": ["numpy_kim"],
    }
    yield (
        "Kim, 200 data sets",
        curves((np.arange(100) + 0.5) / 100, 200, 0.1),
        squared_error,
        contenders,
    )
    for n in (100, 1000, 10_000, 30_011, 100_000, 1_000_000):
        contenders = {
            "jboot": ["jboot_curve"],
            "lokerns": ["R", "lokerns"],
            "dpill + locpoly": ["R", "locpoly"],
        }
        if n <= 1000:
            contenders["KernelReg"] = ["statsmodels_curve"]
        yield f"curve, n={n:,}", curves(np.sort(random.random(n))), squared_error, contenders
    yield (
        "curves, 1,000 of n=100",
        curves(AT[1::3], 1000),
        squared_error,
        {"jboot": ["jboot_curve"], "lokerns": ["R", "lokerns"]},
    )

    for name in ("mean", "correlation", "median", "quantile", "trimmed_mean"):
        for n, method in [(100, "bca"), (1000, "percentile"), (10_000, "percentile")]:
            contenders = {"jboot": ["jboot_statistic", name, method]}
            for batches in ["default"] * (n <= 1000) + ["tuned"]:
                contenders[f"SciPy {batches} batch"] = ["scipy_statistic", name, method, batches]
            yield (
                f"statistic {name}, {method}, n={n:,}",
                random.normal(size=(n, 2)),
                width,
                contenders,
            )
    for kind in ("MovingBlock", "CircularBlock", "Stationary"):
        contenders = {name: [f"{name}_blocks", kind] for name in ("jboot", "arch")}
        yield f"blocks {kind}, n=1,025", random.normal(size=(1025, 1)), width, contenders


def measure(words, folder, rows, rscript):
    """The first and warm seconds, peak megabytes and answer; or why there are none."""
    files = [folder / "data", str(rows), folder / "result"]
    if words[0] != "R":
        command = [sys.executable, HERE / "contenders.py", words[0], *files, *words[1:]]
    elif rscript:
        command = [rscript, HERE / "peers.R", words[1], *files]
    else:
        return "missing"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        return "missing" if os.waitstatus_to_exitcode(status) == 3 else "failed"
    result = json.loads((folder / "result").read_text())
    times, megabytes = (
        result["times"],
        usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    )
    return (
        times[0],
        np.median(times[1:] or times),
        megabytes,
        np.array([np.nan if v == "NA" else v for v in result["answer"]], float),
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", help="run the jobs whose titles contain one of these")
parser.add_argument("--quick", action="store_true", help="leave out the jobs that take R minutes")
parser.add_argument("--rscript", default=shutil.which("Rscript"))
options = parser.parse_args()
print("| job | contender | first call (s) | warm (ms) | warm / first row | peak (MB) | answer |")
print("|---|---|--:|--:|--:|--:|---|")
with tempfile.TemporaryDirectory() as name:
    for title, data, quality, contenders in jobs(options.quick):
        if options.only and not any(word in title for word in options.only):
            continue
        data.T.tofile(Path(name) / "data")
        base = None
        for label, words in contenders.items():
            found = measure(words, Path(name), len(data), options.rscript)
            cells = f"{found} | | | |"
            if not isinstance(found, str):
                first, warm, megabytes, answer = found
                base = base or warm
                cells = f"{first:.2f} | {1e3 * warm:,.1f} | {warm / base:.2f} | "
                cells += f"{megabytes:.0f} | {quality(data, answer)}"
            print(f"| {title} | {label} | {cells} |", flush=True)
            title = ""
