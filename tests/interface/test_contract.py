"""The contract that every public computation keeps. Add a row for each new function.

A row maps (key, x, y, setting) to (values, status), for a continuous `setting` near 0.5.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jboot
from jboot import bandwidth, schemes, stats
from jboot._core.arrays import get_namespace

N = 30
AT = np.array([0.2, 0.55, 0.8])
GROUPS = np.arange(N) % 6


def weights(setting):
    return jboot.RankWeights(a=setting, b=1 + setting, t=0.8)


def create_sample_weights(x, setting):
    return 1 + setting * x


def get_fit_outputs(fit):
    return (fit.coef, fit.objective, fit.scale, fit.predict(AT)), fit.status


def get_bootstrap_outputs(boot, level, method=None):
    return (boot.standard_error, boot.interval(level, method)), boot.status


def get_curve_outputs(fit, derivative=0):
    return (fit.predict(AT, derivative), fit.bandwidth_at(AT)), fit.status


def compute_correlation(data):
    x, y = (column - column.mean() for column in data)
    return (x * y).sum() / jnp.sqrt((x * x).sum() * (y * y).sum())


def compute_weighted_ratio(data, weights):
    return (weights * data[1]).sum() / (weights * (1 + data[0])).sum()


def create_scheme_case(scheme, statistic=stats.mean):
    return lambda k, x, y, s: get_bootstrap_outputs(
        jboot.bootstrap(k, statistic, x + y, 40, scheme), s
    )


def create_fit_case(scheme=None, method=None, stage=lambda fit: fit, estimator=jboot.lws):
    def row(k, x, y, s):
        return get_bootstrap_outputs(
            stage(estimator(k, x, y, weights(s))).bootstrap(k, 20, scheme), s, method
        )

    return row


def create_selector_case(selector, degree=1):
    return lambda k, x, y, s: get_curve_outputs(jboot.kernel_regression(x, y, selector(k), degree))


def without_status(function):
    """For functions that return bare numbers, NaN is the only report of bad input."""
    return lambda *arguments: (function(*arguments), None)


def path(k, x, y, s):
    result = jboot.trimming_path(k, x, y, [0.7, 0.9], a=s, b=1)
    return (result.coef, result.scale), result.status.max()


def second_mode(k, x, y, s):
    boot = jboot.bootstrap(k, stats.median, x + y + 50 * (np.arange(N) % 2), 200)
    mode = boot.second_mode()
    return mode.share * boot.estimate, mode.status


def run_simulation(k, x, y, s):
    settings = get_namespace(x, y, s).stack([s, y.mean() + x[0]])  # a closed-over array is dynamic

    def run_experiment(key):
        scale, shift = jnp.asarray(settings)
        return jax.random.normal(key, (), np.float32) * scale + shift

    draws = jboot.simulate(k, run_experiment, 9)
    return jboot.coverage(draws - s, draws + draws**2, 0.0).width


def run_grid(k, x, y, s):
    def run_experiment(y, key, shift, n):
        return jax.random.normal(key, (n,), np.float32).mean() * shift + y.mean()

    grid = {"shift": jnp.asarray(s + x[:2]), "n": [2, 3]}
    return jboot.simulate(k, jax.tree_util.Partial(run_experiment, y), 4, grid=grid)


def band(k, x, y, s):
    fit = jboot.kernel_regression(x, y)
    return (fit.band(k, AT, s, True, n_resamples=20), fit.fitted), fit.status


def run_inference(k, x, y, s):
    fit = jboot.lws(k, x, y, variances=create_sample_weights(x, s)).reweighted()
    mapped = fit.bootstrap(k, 20).map(lambda coef: coef[1] * (1 + coef[0]))
    return (
        mapped.interval(s),
        fit.band(k, AT, s, True, n_resamples=20, scheme=schemes.Cluster(GROUPS)),
        fit.prediction_interval(k, AT, s, variances=s, n_resamples=20),
        fit.test(k, "x1", -s, n_resamples=20).statistic,
    ), fit.status


def run_least_squares(k, x, y, s):
    fit = jboot.ols(x, y, weights=create_sample_weights(x, s))
    boot = fit.bootstrap(k, 20, schemes.Cluster([GROUPS, np.arange(N) // 6]))
    return (fit.coef, fit.r_squared, boot.interval(s)), boot.status


def create_dependent_case(scheme):
    def row(k, x, y, s):
        fit = jboot.kernel_regression(x, y, scheme=scheme)
        return fit.band(k, AT, s), fit.status

    return row


def difference(k, x, y, s):
    change = jboot.kernel_regression(x, y).difference(jboot.kernel_regression(x, x * y))
    return (change.predict(AT), change.band(k, AT, s, True, n_resamples=20)), change.status


CORE = {
    "bootstrap": lambda k, x, y, s: get_bootstrap_outputs(
        jboot.bootstrap(k, compute_correlation, (x, y), 40), s
    ),
    "lts": lambda k, x, y, s: get_fit_outputs(jboot.lts(k, x, y)),
    "soft_lws": lambda k, x, y, s: get_fit_outputs(
        jboot.soft_lws(k, x, y, weights(s), temperature=s / 2)
    ),
    "lws_loss": without_status(
        lambda k, x, y, s: jboot.lws_loss(y - x, weights(s), s, create_sample_weights(x, s))
    ),
    "fixed bandwidth": lambda k, x, y, s: get_curve_outputs(jboot.kernel_regression(x, y, s, 2), 1),
    "Adaptive": lambda k, x, y, s: get_curve_outputs(
        jboot.kernel_regression(x, y, weights=create_sample_weights(x, s))
    ),
    "quantile": without_status(lambda k, x, y, s: stats.quantile(x + y, s)),
    "simulate": without_status(run_simulation),
}
MORE = {
    "simulate a grid": without_status(run_grid),
    "fit.bootstrap": create_fit_case(),
    "studentized": lambda k, x, y, s: get_bootstrap_outputs(
        jboot.bootstrap(k, compute_correlation, (x, y), 40), s, "studentized"
    ),
    "abc": lambda k, x, y, s: get_bootstrap_outputs(
        jboot.bootstrap(k, compute_weighted_ratio, (x, y), 40, weighted=True), s, "abc"
    ),
    "simultaneous": without_status(
        lambda k, x, y, s: jboot.bootstrap(k, stats.mean, jnp.stack([x, y], 1), 40).interval(
            s, simultaneous=True
        )
    ),
    "p_value": without_status(
        lambda k, x, y, s: jboot.bootstrap(k, stats.mean, y - x, 40).p_value(s, "normal")
    ),
    "Stratified": create_scheme_case(schemes.Stratified(GROUPS), stats.median),
    "Cluster": create_scheme_case(schemes.Cluster(np.minimum(GROUPS, 4)), stats.trimmed_mean),
    "Stationary": create_scheme_case(schemes.Stationary(3), stats.trimmed_mean),
    "MovingBlock": create_scheme_case(schemes.MovingBlock()),
    "Subsampling": create_scheme_case(schemes.Subsampling(9)),
    "Bayesian": create_scheme_case(schemes.Bayesian()),
    "second_mode": second_mode,
    "lws": lambda k, x, y, s: get_fit_outputs(
        jboot.lws(k, x, y, weights(s), weights=create_sample_weights(x, s))
    ),
    "reweighted": lambda k, x, y, s: get_fit_outputs(jboot.lws(k, x, y).reweighted()),
    "mm": lambda k, x, y, s: get_fit_outputs(jboot.mm(k, x, y, s + 0.4)),
    "ols": run_least_squares,
    "robust_distances": without_status(lambda k, x, y, s: jboot.lts(k, x, y).robust_distances()),
    "trimming_path": path,
    "reweighted.bootstrap": create_fit_case(stage=lambda fit: fit.reweighted(), method="bca"),
    "reweighted inference": run_inference,
    "reweighted pairs": create_fit_case(schemes.Iid(), stage=lambda fit: fit.reweighted()),
    "soft.bootstrap": create_fit_case(estimator=jboot.soft_lws),
    "full search": lambda k, x, y, s: get_bootstrap_outputs(
        jboot.lts(k, x, y).bootstrap(k, 20, n_starts=256), s
    ),
    "median": create_scheme_case(None, stats.median),
    "Residual": create_fit_case(schemes.Residual()),
    "Wild": create_fit_case(schemes.Wild()),
    "Linearised": create_fit_case(schemes.Linearised()),
    "CrossValidation": create_selector_case(lambda k: bandwidth.CrossValidation()),
    "PlugIn": create_selector_case(lambda k: bandwidth.PlugIn()),
    "Bootstrap": create_selector_case(lambda k: bandwidth.Bootstrap(k, 20), 0),
    "derivative": lambda k, x, y, s: get_curve_outputs(jboot.kernel_regression(x, y), 1),
    "robust": lambda k, x, y, s: get_curve_outputs(jboot.kernel_regression(x, y, robust=True)),
    "band": band,
    "clustered curve": create_dependent_case(schemes.Cluster(GROUPS)),
    "serial curve": create_dependent_case(schemes.MovingBlock()),
    "difference": difference,
    "prediction_interval": without_status(
        lambda k, x, y, s: jboot.kernel_regression(x, y).prediction_interval(
            k, AT, s, n_resamples=20
        )
    ),
    "surface": without_status(
        lambda k, x, y, s: jboot.kernel_regression(
            jnp.stack([x, jnp.cos(40 * x)], 1), y, degree=1
        ).predict([[0.5, 0.1]])
    ),
}
ROWS = CORE | MORE
every_row = pytest.mark.parametrize(
    "name", [*CORE, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)]
)


def create_inputs(seed):
    random = np.random.default_rng(seed)
    x = (random.permutation(N) + random.random(N)) / N
    y = np.sin(4 * x) + 0.3 * random.normal(size=N) + 3 * (np.arange(N) < 2)
    return np.array([0, seed], np.uint32), x, y, np.float64(0.47 + seed / 100)


def flatten_leaves(tree):
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def stack_members(*members):
    return [np.stack(parts) for parts in zip(*members, strict=True)]


@every_row
def test_jit_and_vmap_agree_with_eager_and_isolate_a_bad_member(name):
    row, good, bad = ROWS[name], create_inputs(1), create_inputs(2)
    bad[2][3] = np.nan
    values, status = jax.jit(jax.vmap(row))(*stack_members(good, bad))
    expected, expected_status = row(*good)
    np.testing.assert_allclose(
        flatten_leaves(jax.tree.map(lambda v: v[0], values)), flatten_leaves(expected), 2e-3, 2e-4
    )
    assert np.isnan(flatten_leaves(jax.tree.map(lambda v: v[1], values))).all()
    if expected_status is not None:
        assert status[0] == expected_status
        assert "NaN" in jboot.explain(status[1]) and "NaN" not in jboot.explain(status[0])


@pytest.mark.slow
@every_row
def test_jax_arrays_stay_on_their_device_and_agree_with_numpy(name):
    key, x, y, setting = create_inputs(1)
    device = jax.devices("cpu")[1]
    values, status = ROWS[name](key, *jax.device_put((x, y), device), setting)
    expected, expected_status = ROWS[name](key, x, y, setting)
    if "simulate" not in name:  # its results are always gathered on the host
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(values))
    np.testing.assert_allclose(flatten_leaves(values), flatten_leaves(expected), 2e-3, 2e-4)
    assert status == expected_status


@every_row
def test_any_one_argument_may_be_the_only_traced_one(name):
    arguments = create_inputs(1)
    shapes = set()
    for index, argument in enumerate(arguments):

        def row(value, index=index):
            return flatten_leaves(ROWS[name](*arguments[:index], value, *arguments[index + 1 :])[0])

        shapes.add(jax.eval_shape(row, argument).shape)
    assert len(shapes) == 1


@every_row
def test_new_data_and_settings_compile_nothing(name, compilations):
    ROWS[name](*create_inputs(1))
    before = compilations()
    ROWS[name](*create_inputs(2))
    assert compilations() == before


@every_row
def test_exports_for_accelerators_without_callbacks_or_reduced_precision(name):
    text = jax.export.export(jax.jit(ROWS[name]), platforms=["cuda", "tpu"])(
        *create_inputs(1)
    ).mlir_module()
    assert not re.search(r"custom_call @\w*callback", text)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert not [line for line in products if "HIGHEST" not in line]


@pytest.mark.slow
@pytest.mark.parametrize("name", CORE)
def test_scan(name):
    _, (values, _) = jax.lax.scan(
        lambda _, member: (None, ROWS[name](*member)), None, stack_members(create_inputs(1))
    )
    np.testing.assert_allclose(
        flatten_leaves(values), flatten_leaves(ROWS[name](*create_inputs(1))[0]), 2e-3, 2e-4
    )


def simulate_large_draws(k, x, y, s):
    """So many that a CPU takes them in chunks, and an accelerator at once."""
    return jboot.simulate(k, lambda key: jax.random.gamma(key, 1 + y @ y, (50_000,)).mean(), 24), 0


@pytest.mark.parametrize("row", [ROWS["lts"], simulate_large_draws], ids=["lts", "many draws"])
def test_scan_that_reuses_its_key_has_a_gradient(row):
    key, x, y, setting = create_inputs(1)

    def compute_total(ys):
        return jax.lax.map(lambda y: flatten_leaves(row(key, x, y, setting)[0]).sum(), ys).sum()

    assert jax.eval_shape(jax.grad(compute_total), np.stack([y, -y])).shape == (2, N)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_gradients_match_finite_differences(name, random):
    key, *point = create_inputs(1)
    direction = [random.normal(size=np.shape(part)) for part in point]

    def compute_total(x, y, setting):
        values = flatten_leaves(ROWS[name](key, x, y, setting)[0])
        return (values * jnp.cos(jnp.arange(len(values)))).sum()

    with jax.enable_x64(True):
        forward = jax.jit(lambda *p: jax.jvp(compute_total, p, tuple(direction))[1])(*point)
        gradient = jax.jit(jax.grad(compute_total, (0, 1, 2)))(*point)
        reverse = sum((g * d).sum() for g, d in zip(gradient, direction, strict=True))
        up, down = (
            compute_total(*(p + s * d for p, d in zip(point, direction, strict=True)))
            for s in (1e-7, -1e-7)
        )
        np.testing.assert_allclose(
            [forward, reverse], float(up - down) / 2e-7, rtol=2e-3, atol=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_gradients_are_finite_at_ties_and_zero_residuals(name):
    key, _, _, setting = create_inputs(1)
    x = np.repeat([0.0, 0.1, 0.2, 0.3, 0.9, 1.0], 5)
    gradient = jax.jit(jax.grad(lambda *p: flatten_leaves(ROWS[name](key, *p)[0]).sum(), (0, 1, 2)))
    for y in (np.tile([-1.0, 0, 0, 1, 2], 6), 2 * x):
        assert np.isfinite(flatten_leaves(gradient(x, y, setting))).all()


def test_results_pass_through_jit_with_their_methods():
    key, x, y, _ = create_inputs(1)
    fit, curve = jboot.lws(key, x, y), jboot.kernel_regression(x, y)
    boot = jboot.bootstrap(key, stats.mean, y)

    def call_methods(fit, curve, boot):
        return fit.predict(AT), curve.predict(AT), boot.interval(0.9)

    passed = jax.jit(lambda *results: results)(fit, curve, boot)
    for actual in (jax.jit(call_methods)(fit, curve, boot), call_methods(*passed)):
        np.testing.assert_allclose(
            flatten_leaves(actual), flatten_leaves(call_methods(fit, curve, boot)), 1e-4
        )


def test_invalid_traced_setting_gives_nan_and_a_status():
    _, x, y, _ = create_inputs(1)
    fits = jax.vmap(lambda h: jboot.kernel_regression(x, y, h))(jnp.array([0.3, -1.0]))
    assert (
        jboot.explain(fits.status)
        == "a weight, level, bandwidth or other setting is out of range (1 of 2)"
    )
    assert np.isnan(jax.vmap(lambda fit: fit.predict(0.5))(fits)).tolist() == [False, True]
    with pytest.raises(ValueError, match="batch of results"):
        fits.predict(0.5)
