"""`reweighted()` and `mm` beside R's `lmrob` on real models, with and without planted errors.

python examples/studies/real_models.py [--keys 5] [--seed 0] [--part models|robustbase]

It needs Rscript with robustbase, MASS and nlme, which also supply the data.
"""

import argparse
import io
import subprocess
from typing import NamedTuple

import formulaic
import numpy as np
import pandas as pd
from statsmodels.datasets import grunfeld

import jboot


class Model(NamedTuple):
    source: str
    formula: str
    regressor: str  # the column that receives unit errors
    factor: str
    cluster: str | None = None  # by default 20 runs of consecutive rows


MODELS = [
    Model(
        "MASS::Boston",
        "np.log(medv) ~ crim + rm*chas + np.log(lstat) + C(rad) + bs(dis, df=4)",
        "rm",
        "rad",
    ),
    Model("MASS::whiteside", "Gas ~ Insul*Temp", "Temp", "Insul"),
    Model("MASS::cats", "Hwt ~ Bwt*Sex", "Bwt", "Sex"),
    Model("MASS::birthwt", "bwt ~ age + lwt + C(race)*smoke + ui", "lwt", "race"),
    Model("MASS::UScereal", "calories ~ protein + fat + carbo + sugars + C(shelf)", "fat", "shelf"),
    Model("MASS::crabs", "CW ~ CL*sp + sex", "CL", "sp"),
    Model("MASS::anorexia", "Postwt ~ Prewt*Treat", "Prewt", "Treat"),
    Model("MASS::cabbages", "VitC ~ HeadWt + Cult*Date", "HeadWt", "Date"),
    Model("MASS::Cars93", "np.log(Price) ~ Horsepower + Type + Origin", "Horsepower", "Type"),
    Model("MASS::survey", "Height ~ Wr_Hnd*Sex + Exer", "Wr_Hnd", "Exer"),
    Model("MASS::Sitka", "size ~ Time*treat + I(Time**2)", "Time", "treat", "tree"),
    Model("nlme::Oxboys", "height ~ age + C(Subject)", "age", "Occasion", "Subject"),
    Model("nlme::Orthodont", "distance ~ age*Sex", "age", "Sex", "Subject"),
    Model("nlme::BodyWeight", "weight ~ Time*C(Diet)", "Time", "Diet", "Rat"),
    Model("nlme::MathAchieve", "MathAch ~ SES*Sex + Minority", "SES", "Minority", "School"),
    Model("nlme::Milk", "protein ~ Time*Diet", "Time", "Diet", "Cow"),
    Model("nlme::Oats", "Q('yield') ~ nitro*Variety + Block", "nitro", "Variety"),
    Model("nlme::RatPupWeight", "weight ~ Lsize + sex*Treatment", "Lsize", "Treatment", "Litter"),
    Model("nlme::bdf", "langPOST ~ IQ_verb*C(sex) + ses + Minority", "ses", "sex", "schoolNR"),
    Model("robustbase::NOxEmissions", "LNOx ~ LNOxEm*sqrtWS", "sqrtWS", "julday", "julday"),
    Model("robustbase::education", "Y ~ X1 + X2 + X3 + C(Region)", "X2", "Region"),
    Model("robustbase::wagnerGrowth", "y ~ PA + GPA + HS + GHS + C(Period)", "PA", "Period"),
    Model("robustbase::CrohnD", "weight ~ height*sex + age + treat", "height", "treat"),
    Model("grunfeld", "invest ~ value + capital + C(firm) + C(year)", "value", "year", "firm"),
]
ERRORS = ("level", "cluster", "random")
# The regressions of robustbase's manual.
ROBUSTBASE = {
    "aircraft": "Y ~ .",
    "airmay": "Y ~ .",
    "alcohol": "logSolubility ~ SAG + logPC + RM",
    "Animals2": "np.log(brain) ~ np.log(body)",
    "cloud": "CloudPoint ~ .",
    "coleman": "Y ~ .",
    "delivery": "delTime ~ .",
    "education": "Y ~ X1 + X2 + X3",
    "hbk": "Y ~ .",
    "heart": "clength ~ .",
    "kootenay": "Newgate ~ .",
    "lactic": "Y ~ .",
    "milk": "X1 ~ .",
    "NOxEmissions": "LNOx ~ LNOxEm + sqrtWS",
    "pension": "Reserves ~ .",
    "phosphor": "plant ~ .",
    "pilot": "Y ~ .",
    "pulpfiber": "Y1 ~ X1 + X2 + X3 + X4",
    "salinity": "Y ~ .",
    "starsCYG": "log_light ~ .",
    "steamUse": "Steam ~ fattyAcid + op_days + temperature",
    "telef": "Calls ~ .",
    "toxicity": "toxicity ~ .",
    "wagnerGrowth": "y ~ PA + GPA + HS + GHS",
    "wood": "y ~ .",
}
LMROB = """
library(robustbase); data <- read.csv(file("stdin"))
for (seed in seq_len(as.integer(commandArgs(TRUE)))) {
  set.seed(seed); fit <- suppressWarnings(lmrob(V0 ~ ., data, k.max = 2000, max.it = 2000))
  errors <- if (fit$converged) sqrt(diag(vcov(fit))) else NaN * coef(fit)
  cat(format(c(coef(fit), errors), digits = 15), "\n")
}
"""


def run_r(code, *arguments, text=None):
    command = ["Rscript", "-e", code, *arguments]
    return io.StringIO(subprocess.check_output(command, input=text, text=True))


def load_data(source):
    if source == "grunfeld":
        return grunfeld.load_pandas().data
    data = pd.read_csv(run_r(f"write.csv({source}, row.names = FALSE)"))
    return data.rename(columns=lambda name: name.replace(".", "_"))


def build_arrays(formula, data):
    y, X = formulaic.model_matrix(formula, data, context={"np": np})
    return X.iloc[:, 1:].astype(float), y.iloc[:, 0].astype(float)


def fit_lmrob(X, y, seed_count):
    """Return the coefficients and standard errors, each (seeds, p)."""
    table = pd.DataFrame(np.column_stack([y, X])).add_prefix("V").to_csv(index=False)
    output = np.loadtxt(run_r(LMROB, str(seed_count), text=table), ndmin=2)
    return np.split(output, 2, axis=1)


def plant_errors(model, data, kind, random):
    """Return X and y with unit errors in one level or one cluster, or with shifted responses."""
    X, y = build_arrays(model.formula, data)
    data = data.loc[X.index].astype({model.regressor: float})
    if kind == "random":
        return X, y + 10 * y.std() * (random.random(len(y)) < 0.1)
    if kind == "level":
        rows = data.index[data[model.factor] == data[model.factor].mode()[0]]
        rows = random.choice(rows, min(len(data) // 12, len(rows) // 4), replace=False)
    else:
        labels = data[model.cluster] if model.cluster else np.arange(len(data)) * 20 // len(data)
        rows = data.index[labels == random.choice(np.unique(labels))]
    data.loc[rows, model.regressor] *= 10
    return build_arrays(model.formula, data)[0], y


def compare_models(options):
    """Shifts are the largest over the coefficients, in `lmrob`'s standard errors."""
    estimators = [lambda *data: jboot.lws(*data).reweighted(), jboot.mm]
    print("| data | n | p | narrowed | distance | keys | " + " | ".join(ERRORS) + " |")
    failure_count = 0
    for index, model in enumerate(MODELS):
        data, random = load_data(model.source), np.random.default_rng([options.seed, index])
        X, y = build_arrays(model.formula, data)
        peer, errors = fit_lmrob(X, y, options.keys)
        unit = np.nanmedian(errors, axis=0)
        fits = [[fit(key, X, y) for key in range(options.keys)] for fit in estimators]
        coefficients = np.array([*([fit.coef for fit in by_key] for by_key in fits), peer])
        nearest = np.abs((peer - coefficients[1, 0]) / unit).max(axis=1).argmin()
        shifts = [coefficients[:2, 0] - peer[nearest], np.ptp(coefficients, axis=1)]
        for kind in ERRORS:
            arrays = plant_errors(model, data, kind, random)
            fits.append([fit(0, *arrays) for fit in estimators])
            planted = [*(fit.coef for fit in fits[-1]), fit_lmrob(*arrays, 1)[0][0]]
            shifts.append(planted - coefficients[:, 0])
        statuses = np.array([fit.status for group in fits for fit in group])
        failure_count += np.count_nonzero(statuses & jboot.Status.NOT_CONVERGED)
        cells = [" / ".join(f"{v:.1f}" for v in np.abs(s / unit).max(axis=1)) for s in shifts]
        narrowed = "yes" if "narrowed" in fits[0][0].summary().facts["cutoff"] else ""
        name = model.source.split("::")[-1]
        print(f"| {name} | {len(y)} | {len(unit)} | {narrowed} | {' | '.join(cells)} |", flush=True)
    print(f"{failure_count} fits did not converge")


def compare_robustbase(options):
    """The distance is from the nearest of `lmrob`'s fits, for the worst of jboot's keys."""
    print("| data | n | p | distance | between lmrob's seeds | standard errors over lmrob's |")
    for name, formula in ROBUSTBASE.items():
        X, y = build_arrays(formula, load_data(f"robustbase::{name}"))
        peer, errors = fit_lmrob(X, y, options.keys)
        fits = [jboot.mm(key, X, y) for key in range(options.keys)]
        distance = max(np.abs((fit.coef - peer) / errors).max(axis=1).min() for fit in fits)
        spread = (np.ptp(peer, axis=0) / errors[0]).max()
        ratios = fits[0].bootstrap(0, 4000).standard_error / errors[0]
        print(
            f"| {name} | {len(y)} | {len(ratios)} | {distance:.3f} | {spread:.3f} "
            f"| {ratios.min():.2f} to {ratios.max():.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=("models", "robustbase"), default="models")
    options = parser.parse_args()
    {"models": compare_models, "robustbase": compare_robustbase}[options.part](options)
