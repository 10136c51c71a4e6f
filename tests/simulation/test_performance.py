import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jboot

GRID = {"name": ["a", "b"], "mu": [0.0, 1.0, 5.0]}
MU = np.array(GRID["mu"])[:, None, None]


def test_measures_and_their_errors_match_the_textbook_formulas(random):

    estimate = MU + random.normal(0.2, size=(2, 3, 50, 2))
    half_width = random.uniform(1, 2, estimate.shape)
    estimate[1, 2, :3, 0] = np.nan
    frame = jboot.performance(
        GRID, lambda mu: mu, estimate, (estimate - half_width, estimate + half_width)
    )
    assert frame.n_failed.tolist() == [0] * 10 + [3, 0]
    error, width = estimate[1, 2, 3:, 0] - 5, 2 * half_width[1, 2, 3:, 0]
    rmse, hits = np.sqrt(np.mean(error**2)), np.sum(abs(error) <= width / 2) / 50
    expected = {"name": "b", "mu": 5, "component": "[0]"}
    expected |= {"bias": error.mean(), "bias_error": stats.sem(error)}
    expected |= {"rmse": rmse, "rmse_error": stats.sem(error**2) / (2 * rmse)}
    expected |= {"coverage": hits, "coverage_error": np.sqrt(hits * (1 - hits) / 49)}
    expected |= {"width": width.mean(), "width_error": stats.sem(width), "n_failed": 3}
    assert list(frame) == list(expected) and frame.iloc[10].to_dict() == pytest.approx(expected)


def test_errors_are_the_spread_of_repeated_studies_also_with_dependent_components(random):
    estimate = random.exponential(size=(400, 300, 1)) + random.normal(size=(400, 300, 3)) / 3
    ends = estimate - 1, 2 * estimate
    frame = jboot.performance({"study": range(400)}, 0.8, estimate, ends, pooled=True)
    for name in ("bias", "rmse", "coverage", "width"):
        assert frame[f"{name}_error"].mean() == pytest.approx(frame[name].std(), 0.12)
    assert frame.coverage[7] == jboot.coverage(ends[0][7], ends[1][7], 0.8).hits


@pytest.mark.parametrize(
    "truth",
    [
        lambda mu: [mu, mu],
        lambda **cell: cell["mu"],
        np.broadcast_to(MU, (2, 3, 4, 2)),
        np.broadcast_to(MU[..., 0], (2, 3, 4)),
    ],
)
def test_each_form_of_the_truth(truth):
    frame = jboot.performance(GRID, truth, np.zeros((2, 3, 4, 2)))
    assert frame.bias.tolist() == (-frame.mu).tolist() and "coverage" not in frame


def test_dict_keys_label_rows_and_arrays_broadcast():
    one, two = np.ones(4), np.ones((4, 2))
    frame = jboot.performance(None, {"s": 3, "c": [1, 0]}, {"s": one, "c": two})
    assert dict(zip(frame.component, frame.bias, strict=True)) == {"s": -2, "c[0]": 0, "c[1]": 1}
    frame = jboot.performance(None, 0, one, {"wide": (-one, one), "off": (one, 2 * one)})
    assert frame[["component", "bias", "coverage"]].values.tolist() == [
        ["wide", 1, 1],
        ["off", 1, 0],
    ]
    assert jboot.performance({"c": jnp.array([0.1])}, 0, np.ones((1, 4))).c.tolist() == [0.1]
    frame = jboot.performance({"f": [np.mean, np.median]}, 0, np.ones((2, 4)))
    assert frame.f.tolist() == ["mean", "median"] and "component" not in frame


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"n": [1, 2]}, [0, 1], np.ones((2, 5, 2))), "per component or one per cell"),
        (({"n": [1, 2]}, [0, 1], np.ones((2, 5))), "function of the settings"),
        ((None, [0, 1], np.ones((2, 2))), "per component or one per run"),
        (({"n": [1, 2]}, lambda n: [n] * 3, np.ones((2, 5))), "must return"),
        (({"n": [1, 2]}, 0, np.ones((3, 5))), "grid's axes"),
        (({"n": [1, 2]}, 0, np.ones((2, 1))), "at least 2 runs"),
        (({"bias": [1]}, 0, np.ones((1, 5))), "rename"),
        ((None, {"a": 0}, {"b": np.ones(3)}), "no entry"),
        ((None, 0, None, np.ones((2, 3))), "pair"),
        ((None, 0, np.ones(3), (np.ones(4), np.ones(4))), "shapes"),
        ((None, 0), "an estimate, an interval"),
    ],
)
def test_ambiguous_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        jboot.performance(*arguments)
