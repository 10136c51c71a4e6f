import functools
import itertools
import math
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jboot
from jboot import schemes
from jboot._simulation import checkpoint

slow = pytest.mark.slow


def draw_noise(key, *shape):
    return jax.random.normal(key, shape, np.float32)


def compute_product(key, n, rho):
    x, e = draw_noise(key, 2, n)
    return {"mean": (x * (rho * x + jnp.sqrt(1 - rho**2) * e)).mean(), "first": x[:2]}


def draw_shifted(key, a, b=0):
    return a * draw_noise(key) + b


def assert_cells(actual, experiment, grid, n_runs):
    """Each cell beside JAX's own `vmap` of the experiment at its settings."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(4), np.arange(n_runs))
    for cell in itertools.product(*map(enumerate, grid.values())):
        index, values = zip(*cell, strict=True)
        bound = functools.partial(experiment, **dict(zip(grid, values, strict=True)))
        expected = jax.jit(jax.vmap(bound))(keys)
        for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(a[index], b, 1e-5, 1e-6, strict=False)
            assert a[index].shape == b.shape


@pytest.fixture
def saved_chunks(monkeypatch):
    """The start and length of every chunk that is saved."""
    chunks, save_runs = [], checkpoint.Checkpoint.save_runs

    def record_chunk(self, start, leaves):
        chunks.append((start, len(leaves[0])))
        save_runs(self, start, leaves)

    monkeypatch.setattr(checkpoint.Checkpoint, "save_runs", record_chunk)
    return chunks


def test_settings_in_a_jax_array_share_one_trace_and_program(compilations):
    grid, traces = {"rho": jnp.array([0, 0.5, 0.9]), "n": [3, 5]}, []
    other_grid = {"n": [5], "rho": jnp.array([0.1])}
    jboot.simulate(4, draw_noise, 2)
    before = compilations()
    actual = jboot.simulate(
        4, lambda k, **s: traces.append(s) or compute_product(k, **s), 7, 7, grid=grid
    )
    assert (compilations() - before, len(traces)) == (2, 2)
    jboot.simulate(5, compute_product, 7, 7, grid=other_grid)
    assert compilations() - before == 2
    assert actual["first"].shape == (3, 2, 7, 2)
    assert_cells(actual, compute_product, grid, 7)


def fit_robustly(key, v):
    data = jboot.datasets.contaminated_regression(key, 30, 2, v / 4)
    return jboot.lws(key, *data, jboot.RankWeights(v, 1, 0.8)).coef


@pytest.mark.parametrize(
    ("experiment", "values"),
    [
        (lambda k, v: jnp.where(jnp.arange(4) < v, draw_noise(k, 4), v**4 / 7), [1, 300]),
        (lambda k, v: draw_noise(k, 2) * v, [np.ones(2), np.arange(2.0)]),
        (lambda k, v: draw_noise(k) + (v - 1e9), [1e9 + 0.25, 1e9 + 0.5]),
        (lambda k, v: draw_noise(k) + [0.5, 2.0][type(v) is int], [0, 0.0, False]),
        (lambda k, v: draw_noise(k) + np.random.default_rng(v).random(), [1, 2**40]),
        (lambda k, v: v, [0.5, 2.0]),
        pytest.param(fit_robustly, jnp.array([0.4, 0.8]), marks=slow),
    ],
)
def test_each_cell_receives_its_own_value(experiment, values):
    assert_cells(jboot.simulate(4, experiment, 3, grid={"v": values}), experiment, {"v": values}, 3)


def ignore_domain_error(key, v):
    try:
        return draw_noise(key) / math.sqrt(v)
    except ValueError, TypeError:
        return draw_noise(key) * 0


@pytest.mark.parametrize(
    ("experiment", "values"),
    [
        (lambda k, v: draw_noise(k) if v else draw_noise(k) > 0, [None, "a", (1, 2)]),
        (lambda k, v: v(draw_noise(k, 3)), [jnp.mean, lambda x: x[0]]),
        pytest.param(lambda k, v: draw_noise(k) ** v, [2, 3, 2.0], marks=slow),
        pytest.param(ignore_domain_error, [1.0, -1.0, 4.0], marks=slow),
        pytest.param(
            lambda k, v: jboot.bootstrap(k, jboot.stats.mean, draw_noise(k, 8), 9, v).replicates,
            [schemes.Iid(), schemes.MovingBlock(2), schemes.MovingBlock(3)],
            marks=slow,
        ),
    ],
)
def test_settings_may_change_the_operations(experiment, values):
    assert_cells(jboot.simulate(4, experiment, 3, grid={"v": values}), experiment, {"v": values}, 3)


@pytest.mark.parametrize("kind", [tuple, np.array, pd.Series, lambda _: range(2, 4)])
def test_any_sequence_gives_python_numbers(kind):
    actual = jboot.simulate(
        4, lambda k, n: np.ones(n).sum() + n**30 / 1e9, 1, grid={"n": kind([2, 3])}
    )
    np.testing.assert_allclose(actual[:, 0], [2 + 2**30 / 1e9, 3 + 3**30 / 1e9], 1e-6)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"a": []}, "is empty"),
        ({"a": 3}, r"write \[value\]"),
        ({"a": "abc"}, "not str"),
        ({"a": np.array(1.0)}, "list of values"),
        ({"a": {1, 2}}, "not set"),
        ([1, 2], "dict of lists"),
        ({"c": [1]}, "unexpected keyword argument 'c'"),
        ({"b": [1]}, "missing a required argument: 'a'"),
        ({"a": [1.0, np.ones(2)]}, "one structure and shape"),
    ],
)
def test_invalid_grids_raise_before_any_run(grid, message, saved_chunks, tmp_path):
    with pytest.raises(ValueError, match=message):
        jboot.simulate(4, draw_shifted, 3, checkpoint=tmp_path, grid=grid)
    assert not saved_chunks


def test_results_with_different_functions_raise():
    with pytest.raises(ValueError, match="return arrays"):
        jboot.simulate(
            4,
            lambda k, a: jax.tree_util.Partial(lambda z: a * z, draw_noise(k)),
            3,
            grid={"a": [1, 2]},
        )


def test_errors_name_their_cell_and_memory_is_checked():
    with pytest.raises(ZeroDivisionError, match="cell {'a': 0}"):
        jboot.simulate(4, lambda k, a: 1 / a, 3, grid={"a": [1, 0, 2]})
    with pytest.raises(ValueError, match=r"(?s)between 0 and 1.*'v': 5"):
        jboot.simulate(4, fit_robustly, 3, grid={"v": [5]})
    with pytest.raises(ValueError, match="GiB of memory"):
        jboot.simulate(4, draw_shifted, 10**8, grid={"a": range(10**5)})


def test_gradients_reach_a_closure_and_the_grid():
    def run_grid(a, b):
        grid = {"b": b, "c": [1, 2]}
        return jboot.simulate(4, lambda k, b, c: draw_shifted(k, a, b * c), 3, grid=grid)

    slopes = jax.jit(jax.grad(lambda a, b: run_grid(a, b).sum(), (0, 1)))(2.0, jnp.ones(2))
    assert slopes[0] == pytest.approx(4 * jboot.simulate(4, draw_noise, 3).sum(), 1e-5)
    assert slopes[1].tolist() == [9, 9]


@slow
def test_custom_derivative_uses_its_cells_setting():
    def experiment(a, key, v):
        steep = jax.custom_jvp(lambda x: x)
        steep.defjvp(lambda x, dx: (x[0], v * dx[0]))
        return steep(a + draw_noise(key))

    def compute_means(a):
        return jboot.simulate(4, functools.partial(experiment, a), 2, grid={"v": [2.0, 3.0]}).mean(
            1
        )

    assert jax.jacrev(compute_means)(1.0).tolist() == [2, 3]


def test_grid_on_a_mesh_shows_one_progress_bar(capsys):
    mesh, grid = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")), {"a": [1.0, 2.0, 3.0]}
    actual = jboot.simulate(4, draw_shifted, 7, mesh=mesh, progress=True, grid=grid)
    assert_cells(actual, draw_shifted, grid, 7)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "21/21" in shown


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_extended_grid_computes_only_what_is_new(tmp_path, saved_chunks):
    def draw_scaled(key, a, b):
        return draw_noise(key) * a / 3 + b

    def run_simulation(n_runs, directory=tmp_path, **grid):
        saved_chunks.clear()
        return jboot.simulate(4, draw_scaled, n_runs, 4, checkpoint=directory, grid=grid)

    run_simulation(4, a=[0.7], b=[1])
    extended = run_simulation(4, b=[2, 1], a=np.array([0.1, 0.7, 0.3]))
    assert saved_chunks == [(0, 4)] * 5
    np.testing.assert_array_equal(extended, run_simulation(4, None, b=[2, 1], a=[0.1, 0.7, 0.3]))
    assert_cells(run_simulation(6, a=[0.3], b=[2]), draw_scaled, {"a": [0.3], "b": [2]}, 6)
    assert saved_chunks == [(4, 2)]
    runs, stored = jboot.load_checkpoint(tmp_path)
    assert stored["a"].tolist() == [0.1] * 8 + [0.3] * 10 + [0.7] * 8
    chosen = (stored["a"] == 0.7) & (stored["b"] == 2)
    assert runs[chosen].tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(stored[""][chosen], extended[0, 1])


@settings(max_examples=8)
@given(
    st.lists(st.lists(st.sampled_from([0, 0.0, False, 2.5, "../a", None]), min_size=1), max_size=3)
)
def test_any_sequence_of_grids_runs_each_cell_once(tmp_path_factory, lists):
    directory = tmp_path_factory.mktemp("grid")
    draws = jboot.simulate(4, draw_noise, 2)
    for count, values in enumerate(lists, 1):
        before = {
            path: time for path, time in get_modification_times(directory).items() if path.is_file()
        }
        actual = jboot.simulate(
            4,
            lambda k, v: draw_noise(k) + len(repr(v)),
            2,
            2,
            checkpoint=directory,
            grid={"v": values},
        )
        np.testing.assert_allclose(actual, [draws + len(repr(v)) for v in values], 1e-5)
        assert before.items() <= get_modification_times(directory).items()
        assert len(get_modification_times(directory)) == 2 * len(
            set(map(repr, sum(lists[:count], [])))
        )


@pytest.mark.parametrize(
    ("key", "experiment", "grid", "message"),
    [
        (5, draw_shifted, {"a": [2.0]}, "another key"),
        (5, draw_shifted, {"a": [3.0]}, "another key"),
        (4, functools.partial(draw_shifted, b=1), {"a": [3.0, 2.0]}, "another experiment"),
        (4, functools.partial(draw_shifted, b=1), {"a": [3.0]}, "another experiment"),
        (4, lambda k, a: draw_noise(k) * {3.0: 1}[a], {"a": [3.0]}, "another experiment"),
        (4, draw_shifted, {"a": [2.0], "b": [0]}, r"settings \['a'\]"),
        (4, draw_noise, None, "holds a grid"),
    ],
)
def test_mismatched_grid_raises_and_modifies_no_file(tmp_path, key, experiment, grid, message):
    jboot.simulate(4, draw_shifted, 2, 2, checkpoint=tmp_path, grid={"a": [2.0]})
    before = get_modification_times(tmp_path)
    with pytest.raises(ValueError, match=message):
        jboot.simulate(key, experiment, 2, 2, checkpoint=tmp_path, grid=grid)
    assert get_modification_times(tmp_path) == before


def test_cell_is_a_plain_checkpoint_and_a_plain_one_takes_no_grid(tmp_path, saved_chunks):
    actual = jboot.simulate(4, draw_shifted, 2, 2, checkpoint=tmp_path, grid={"a": [2.0]})
    (cell,) = tmp_path.iterdir()
    plain = jboot.simulate(4, functools.partial(draw_shifted, a=2.0), 2, checkpoint=cell)
    assert plain.tolist() == actual[0].tolist() and len(saved_chunks) == 1
    with pytest.raises(ValueError, match="without a grid"):
        jboot.simulate(4, draw_shifted, 2, checkpoint=cell, grid={"a": [2.0]})


def test_function_settings_are_distinguished_or_rejected(tmp_path, saved_chunks):
    def run_simulation(*functions):
        grid = {"f": functions}
        return jboot.simulate(
            4, lambda k, f: f(draw_noise(k)), 2, 2, checkpoint=tmp_path, grid=grid
        )

    def create_multiplier(c):
        return lambda z: c * z

    first = run_simulation(create_multiplier(2.0), create_multiplier(3.0), lambda z: z * 4.0)
    assert (
        run_simulation(lambda z: z * 5.0, create_multiplier(3.0))[1].tolist() == first[1].tolist()
    )
    assert len(saved_chunks) == 4
    with pytest.raises(ValueError, match="cannot be verified"):
        run_simulation(create_multiplier(6.0))
    with pytest.raises(ValueError, match="cannot distinguish"):
        run_simulation(*(eval("lambda z: c * z", {"c": c}) for c in (1.0, 2.0)))


@slow
def test_damaged_cell_is_the_only_one_recomputed(tmp_path, monkeypatch, saved_chunks):
    grid = {"a": [1.0, 2.0, 3.0]}
    actual = jboot.simulate(4, draw_shifted, 2, 2, checkpoint=tmp_path, grid=grid)
    next(tmp_path.rglob("*.npz")).write_bytes(b"?")
    monkeypatch.setattr(checkpoint, "__version__", "9.9")
    with pytest.warns(UserWarning, match="damaged"):
        again = jboot.simulate(
            4, lambda k, a: a * draw_noise(k), 2, 2, checkpoint=tmp_path, grid=grid
        )
    assert len(saved_chunks) == 4 and again.tolist() == actual.tolist()
    with pytest.raises(ValueError, match="another experiment"):
        jboot.simulate(
            4, lambda k, a: a + draw_noise(k), 2, 2, checkpoint=tmp_path, grid={"a": [9.0]}
        )


OBJECTS = """
import enum, functools, sys, jax, jax.numpy as jnp, numpy as np, jboot
class Plain:
    def __init__(self, size): self.size, self.me, self.names = size, self, set("abcdef")
    def method(self): pass
Kind = enum.Enum("Kind", "a b")
values = [
    Plain(1), Plain(2), Plain(1).method, Kind.a, Kind.b, lambda: 1, lambda: 2, jnp.mean, np.mean,
    np.sin, jnp.add, jax.jit(lambda: 3), functools.partial(max, 1), set("abcdef"), {"a": 1}, Plain,
    jboot.RankWeights(t=0.7), jboot.RankWeights(t=0.8), jboot.schemes.Cluster(list("aabb")),
    jboot.schemes.Wild(), jboot.stats.median, np.ones(2), jnp.zeros(2), jax.random.key(1),
    float("nan"), "<a>", "a/\\0" * 200, (1, 2), [1, 2], 1, 1.0, True, "1",
]
jboot.simulate(4, lambda k, v: jax.random.normal(k), 1, checkpoint=sys.argv[1], grid={"v": values})
assert len(jboot.load_checkpoint(sys.argv[1])[0]) == len(values)
"""


@slow
def test_cells_have_the_same_identity_in_another_process(tmp_path, monkeypatch):
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        subprocess.run([sys.executable, "-c", OBJECTS, tmp_path], check=True, timeout=120)


@slow
def test_cells_of_two_keys_are_not_loaded_as_one_grid(tmp_path):
    for key in (4, 5):
        jboot.simulate(key, draw_shifted, 1, checkpoint=tmp_path / str(key), grid={"a": [key]})
    shutil.copytree(tmp_path / "5", tmp_path / "4", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="different shapes or keys"):
        jboot.load_checkpoint(tmp_path / "4")
