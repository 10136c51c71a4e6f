"""Cluster resamples: whole clusters, ids renewed only on request, and a status for biased ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jboot
from jboot import Status, schemes, stats

_random = np.random.default_rng(4)
X, Y = _random.exponential(size=(2, 40))
EQUAL = _random.permutation(np.arange(40) % 8)
UNEQUAL = _random.permutation(np.repeat(np.arange(8), [1, 2, 2, 3, 5, 7, 8, 12]))
COUNT = 50


def create_frame(codes):
    return pd.DataFrame({"x": X, "y": Y, "code": codes, "firm": [f"f{code}" for code in codes]})


def compute_replicates(statistic, data, scheme, count=COUNT, **options):
    return jboot.bootstrap(2, statistic, data, count, scheme, **options).replicates


@pytest.fixture(scope="module")
def draw_counts():
    """How often each resample draws each of 8 clusters."""
    return np.round(
        8 * compute_replicates(lambda _, w: w, np.arange(8), None, weighted=True)
    ).astype(int)


def test_unequal_clusters_compile_once_per_length(draw_counts, compilations):
    rows = [np.repeat(np.arange(40), counts[UNEQUAL]) for counts in draw_counts[:12]]
    frame, scheme = create_frame(UNEQUAL), schemes.Cluster("firm")
    before = compilations()
    boot = jboot.bootstrap(2, lambda d: jnp.median(d["x"]), frame, 12, scheme)
    assert compilations() - before <= len(set(map(len, rows))) + 4
    np.testing.assert_allclose(boot.replicates, [np.median(X[r]) for r in rows])
    deleted = np.array([np.median(X[code != UNEQUAL]) for code in range(8)])
    influences = deleted.mean() - deleted
    assert boot.acceleration == pytest.approx(
        (influences**3).sum() / (influences @ influences) ** 1.5 / 6
    )
    before = compilations()
    ratios = compute_replicates(lambda d: d["x"].sum() / d["y"].sum(), frame, scheme, 12)
    assert compilations() == before  # array methods run in NumPy
    np.testing.assert_allclose(ratios, [X[r].sum() / Y[r].sum() for r in rows])
    with pytest.raises(ValueError, match="under jit or on a mesh, needs weighted=True"):
        jax.jit(lambda x: compute_replicates(jnp.std, x, schemes.Cluster(UNEQUAL)))(X)


def average_segments(d):
    sums, sizes = (jax.ops.segment_sum(x, d["code"], 8) for x in (d["x"], 1 + 0 * d["x"]))
    return (sums / sizes).mean()


def average_groups(frame):
    return frame.groupby("firm")["x"].mean().mean()


GROUPINGS = {
    "column": (average_groups, lambda d: d, "firm"),
    "categorical": (average_groups, lambda d: d.astype({"firm": "category"}), "firm"),
    "index": (average_groups, lambda d: d.set_index("firm"), "firm"),
    "index level": (average_groups, lambda d: d.set_index(["y", "firm"]), ["firm"]),
    "unnamed index": (
        lambda x: x.groupby(level=0).mean().mean(),
        lambda d: d.x.set_axis(d.code.values),
        "index",
    ),
    "tuple": (lambda d: d[0].groupby(d[1]).mean().mean(), lambda d: (d.x, d.code), 1),
    "polars": (lambda d: d.group_by("firm").agg(pl.mean("x"))["x"].mean(), pl.from_pandas, "firm"),
    "arrow": (lambda d: average_groups(d.to_pandas()), pa.table, "firm"),
}


@pytest.mark.parametrize("name", GROUPINGS)
@pytest.mark.parametrize("codes", [EQUAL, UNEQUAL], ids=["equal", "unequal"])
def test_cluster_drawn_twice_counts_as_two_groups(name, codes, draw_counts):
    statistic, convert, relabel = GROUPINGS[name]
    scheme, means = (
        schemes.Cluster(codes, relabel=relabel),
        np.bincount(codes, X) / np.bincount(codes),
    )
    actual = compute_replicates(statistic, convert(create_frame(codes)), scheme, jit=False)
    np.testing.assert_allclose(actual, draw_counts @ means / 8)


def test_jitted_statistic_gets_renewed_ids(draw_counts):
    def run_bootstrap(x):
        data = {"x": x, "code": EQUAL}
        return compute_replicates(average_segments, data, schemes.Cluster("code", relabel=True))

    for function in (run_bootstrap, jax.jit(run_bootstrap)):
        np.testing.assert_allclose(function(X), draw_counts @ np.bincount(EQUAL, X) / 40, 1e-5)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("is_balanced", [True, False])
def test_nested_ids_are_renewed_also_in_inner_resamples(jit, is_balanced, draw_counts):
    plants = 10 * EQUAL + (
        np.median(X) < X if not is_balanced else pd.Series(X).groupby(EQUAL).rank().values > 2
    )
    frame = create_frame(EQUAL).assign(plant=plants if is_balanced else np.where(EQUAL, plants, 0))
    squares = (frame.groupby(["code", "plant"]).x.sum() ** 2).groupby("code").sum().to_numpy()

    def sum_squared_totals(d):
        x, ids = (jnp.asarray(d[name]) if jit else d[name].to_numpy() for name in ("x", "plant"))
        return x @ (ids[:, None] == ids[None]).astype(float) @ x

    scheme = schemes.Cluster("firm", relabel=["firm", "plant"])
    boot = jboot.bootstrap(2, sum_squared_totals, frame, 20, scheme, jit=jit)
    np.testing.assert_allclose(boot.replicates, draw_counts[:20] @ squares)
    if jit:
        expected = jboot.bootstrap(2, jnp.sum, squares, 20).interval(0.5, "studentized")
        np.testing.assert_allclose(boot.interval(0.5, "studentized"), expected)


@pytest.mark.parametrize("jit", [True, False])
def test_other_columns_are_never_altered(jit, draw_counts):
    frame = create_frame(EQUAL).assign(dose=EQUAL + 1)
    expected = (draw_counts @ np.bincount(EQUAL, Y)) / (draw_counts @ np.bincount(EQUAL, EQUAL + 1))
    for labels in ("code", EQUAL + 1):
        actual = compute_replicates(
            lambda d: d["y"].mean() / d["dose"].mean(), frame, schemes.Cluster(labels), jit=jit
        )
        np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize("jit", [True, False])
def test_statistic_that_depends_on_the_label_column_needs_relabel(jit, draw_counts):
    def compute_product(d):
        return d["code"] @ d["x"]

    frame = create_frame(EQUAL)
    for labels in ("code", frame.code):
        with pytest.raises(ValueError, match=r"Cluster\('code', relabel=True\).*relabel=False"):
            compute_replicates(compute_product, frame, schemes.Cluster(labels), jit=jit)
    actual = compute_replicates(
        compute_product, frame, schemes.Cluster("code", relabel=False), jit=jit
    )
    np.testing.assert_allclose(actual, draw_counts @ np.bincount(EQUAL, EQUAL * X))


@pytest.mark.parametrize(
    ("scheme", "weighted", "message"),
    [
        (schemes.Cluster("firm", relabel="plant"), False, "relabel names the column 'plant'"),
        (schemes.Cluster(EQUAL, relabel=True), False, "labels that are a column"),
        (schemes.Cluster("firm", relabel=True), True, "weighted=False"),
    ],
)
def test_invalid_relabel_raises_value_error(scheme, weighted, message):
    with pytest.raises(ValueError, match=message):
        compute_replicates(
            lambda d, w=None: d["x"].mean(), create_frame(EQUAL), scheme, weighted=weighted
        )


def test_biased_replicates_set_a_status_and_warn():
    codes = np.arange(120) // 3
    totals = pd.Series(10 + np.random.default_rng(0).normal(size=120), codes)

    def run_bootstrap(**options):
        scheme = schemes.Cluster(codes, **options)
        return jboot.bootstrap(
            0, lambda x: x.groupby(level=0).sum().mean(), totals, 99, scheme, jit=False
        )

    boot = run_bootstrap()
    assert boot.status == Status.BIASED_REPLICATES and "centred far" in str(boot.summary())
    with pytest.warns(jboot.BootstrapWarning, match="relabel"):
        boot.interval()
    assert run_bootstrap(relabel="index").status == 0


def test_explained_or_moderate_bias_sets_no_status(random):
    walk = random.normal(size=200).cumsum()
    assert (
        jboot.bootstrap(0, lambda x: jnp.diff(x).std(), walk, 99, schemes.MovingBlock(5)).status
        == 0
    )
    assert (
        jboot.bootstrap(0, lambda x: jnp.stack([x.max(), (x - x.mean()).mean()]), walk, 99).status
        == 0
    )
    assert (
        jboot.bootstrap(0, stats.mean, random.normal(size=(9, 3000)), 2).status
        & Status.BIASED_REPLICATES
        == 0
    )
