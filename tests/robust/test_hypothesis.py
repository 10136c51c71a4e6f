"""Hypotheses against matrices written by hand, and the columns that schemes name."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jboot.formula
from jboot._robust.design import as_design
from jboot._robust.hypothesis import as_contrasts

NOISE = np.random.default_rng(0).normal(size=(60, 5))
PLAIN = as_design(NOISE[:, :3], NOISE[:, 3])
ROW = np.arange(60)
EYE = np.eye(4)


def create_frame(seed=0):
    y, x = np.random.default_rng(seed).normal(size=(2, 60))
    return pd.DataFrame({"y": y, "x": x, "g": np.roll(ROW % 3, seed), "firm": ROW // 10 * 7})


def assert_contrasts(design, hypothesis, matrix, values=0, value=0):
    actual = as_contrasts(design, hypothesis, value)
    matrix = np.atleast_2d(matrix)
    np.testing.assert_allclose(actual[0], matrix.astype(float), rtol=1e-6, strict=True)
    np.testing.assert_allclose(actual[1], np.zeros(len(matrix)) + values, strict=True)


@pytest.mark.parametrize(
    ("hypothesis", "matrix", "values"),
    [
        ("x2", EYE[2], 0),
        (["x1", "Intercept"], EYE[[1, 0]], 0),
        (pd.Index(["x1", "x3"]), EYE[[1, 3]], 0),
        ("x1 = -1e-3", EYE[1], -0.001),
        ("x1 + 2*x2 = 1, x3 == 0", [[0, 1, 2, 0], EYE[3]], [1, 0]),
        ("x1 = x2 = x3", [[0, 1, -1, 0], [0, 0, 1, -1]], 0),
        ("-(x1 - 3) / 2 = x2*4 - -1.", [0, -0.5, -4, 0], -0.5),
        ("x1 = 1, x2 = 3, x2 - x1 = 2, x3", EYE[1:], [1, 3, 0]),
        ("x1, x1 + 1e-14*x2", [EYE[1], [0, 1, 1e-14, 0]], 0),
        ([0, 1, -1, 0], [0, 1, -1, 0], 0),
        (np.float32([[0, 1, 3, 0], [0, 1 / 3, 1, 0]]), [0, 1, 3, 0], 0),
        (pd.Series({"x3": 2, "x1": 1}), [0, 1, 0, 2], 0),
        ({"x3": 2, "x1": 1}, [0, 1, 0, 2], 0),
        (pl.DataFrame({"x2": [1, 0], "intercept": [0, 1]}), EYE[[2, 0]], 0),
    ],
)
def test_each_form_states_its_equations(hypothesis, matrix, values):
    assert_contrasts(PLAIN, hypothesis, matrix, values)


def test_value_is_added_to_the_right_side():
    assert_contrasts(PLAIN, "x1 = 1, x2", EYE[1:3], [3, 2], value=2)
    assert_contrasts(PLAIN, "x1 = 1, x2", EYE[1:3], [3, 5], value=[2, 5])


@pytest.mark.parametrize(
    ("hypothesis", "value", "message"),
    [
        ("x10", 0, "unknown name 'x10'.*'x3'"),
        ("x1 = x1[T.b]", 0, r"unknown name 'x1\[T.b\]'"),
        (pd.Series({"z": 1}), 0, "unknown name 'z'"),
        *((text, 0, "linear equations.*'x3'") for text in ("x1*x2", "1/x1", "x1 >= 0", "", "2x1")),
        ("x1 = 1, 2*x1 = 3", 0, "contradicts itself: row 1"),
        (["x1", "x1"], [0, 1e-20], "contradicts"),
        ("x2, x1 = x1", 0, "row 1 involves no coefficient"),
        (np.zeros(4), 0, "no coefficient"),
        *((wrong, 0, r"shape \(4,\).*'x3'") for wrong in ([1, 0, 0], [], 1, np.ones((1, 1, 4)))),
        ([0, np.nan, 1, 0], 0, "hypothesis holds NaN"),
        ("x1 = 1/0", 0, "hypothesis holds NaN"),
        ("x1", np.nan, "value holds NaN"),
        ("x1, x2", [1, 2, 3], "each of the 2 rows"),
        (["x1", 1], 0, "mixes"),
    ],
)
def test_bad_hypotheses_are_refused(hypothesis, value, message):
    with pytest.raises(ValueError, match=message):
        as_contrasts(PLAIN, hypothesis, value)


def test_contrasts_and_values_may_be_traced():
    matrix, values = jax.jit(lambda c: as_contrasts(PLAIN, [0, 1, c, 0], c))(2.0)
    assert (matrix.tolist(), values.tolist()) == ([[0, 1, 2, 0]], [2])
    redundant = jax.jit(lambda value: as_contrasts(PLAIN, "x1, 3*x1", value)[1])
    assert redundant(jnp.array([0.1, 0.3])) == pytest.approx([0.1])
    assert np.isnan(redundant(jnp.array([0.1, 0.4]))).all()


def test_any_column_name_can_be_used():
    X = pd.DataFrame(NOISE[:, :3], columns=["price, net ($)", "price", 2])
    design = as_design(X, NOISE[:, 3])
    assert_contrasts(design, "price, net ($) = 2*price, `2` = 2", [[0, 1, -2, 0], EYE[3]], [0, 2])
    assert_contrasts(design, "2", EYE[3])
    twice = as_design(X.set_axis(["a", "a", "b"], axis=1), NOISE[:, 3])
    with pytest.raises(ValueError, match="several"):
        as_contrasts(twice, "a = b")


def test_a_term_stands_for_all_of_its_coefficients():
    design = jboot.formula.lts(0, "y ~ I(x**2) + C(g)", create_frame())._design
    for name in ("g", "C(g)", "g = 0", ["g", "C(g)[T.2]"]):
        assert_contrasts(design, name, EYE[2:])
    assert_contrasts(design, "C(g)[T.1] - C(g)[T.2] = I(x**2)", [0, -1, 1, -1])
    with pytest.raises(ValueError, match=r"unknown name 'x'.*the terms \['C\(g\)'\]"):
        as_contrasts(design, "x")
    design = jboot.formula.lts(0, "y ~ x + x:C(g, contr.sum)", create_frame())._design
    for name in ("x:C(g, contr.sum)", "x:C(g)", "g:x"):
        assert_contrasts(design, name, EYE[2:])
    assert_contrasts(design, "x:g, x = 1", EYE[[2, 3, 1]], [0, 0, 1])
    assert_contrasts(jboot.formula.lts(0, "y ~ 0 + C(g) + x", create_frame())._design, "g", EYE[:3])


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, dict])
def test_labels_are_a_copy_of_any_column(kind):
    columns = {name: np.array(column) for name, column in create_frame().items()}
    columns["y"][:10] = np.nan
    data = kind(columns | {"town": list("abcdef") * 10})
    if kind is not pl.DataFrame:
        data["hook"] = [lambda: 0] * 60
    fit = jboot.formula.lts(0, "y ~ x + C(g)", data, nan_policy="omit")
    if kind is dict:
        data["firm"][20] = -1
    else:
        getattr(data, "loc", data)[20, "firm"] = -1
    assert fit._design.get_labels("town").tolist() == list("abcdef") * 10
    assert fit._design.get_labels("firm").tolist() == (ROW // 10 * 7).tolist()
    with pytest.raises(ValueError, match="does not pass through"):
        pickle.loads(pickle.dumps(fit))._design.get_labels("town")
    with pytest.raises(ValueError, match="'farm'.*'firm'"):
        fit._design.get_labels("farm")
    with pytest.raises(ValueError, match="jboot.formula"):
        PLAIN.get_labels("firm")


def test_fits_of_one_formula_share_a_trace_but_not_their_data():
    traces = []
    same = jax.jit(lambda fit: traces.append(fit) or fit)
    for seed in (0, 1):
        passed = same(jboot.formula.lts(0, "y ~ x + C(g)", create_frame(seed)))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="does not pass through jit"):
        passed._design.get_labels("firm")
    for formula in ("y ~ x + C(g + 1, contr.poly)", "y ~ x + C(g, contr.poly)"):
        first, second = (
            jboot.formula.lts(0, formula, create_frame(seed).assign(g=lambda d, s=seed: d.g + s))
            for seed in (0, 1)
        )
        assert jax.tree.structure(first) != jax.tree.structure(second)
    first, second = (
        jboot.formula.lts(0, "y ~ center(x) + C(g)", create_frame(seed)) for seed in (0, 1)
    )
    assert jax.tree.structure(first) != jax.tree.structure(second)
