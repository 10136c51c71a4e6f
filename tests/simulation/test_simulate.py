import contextlib
import errno
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jboot
from jboot._simulation import checkpoint, storage


def experiment(key):
    return {
        "draws": jax.random.normal(key, (3,), np.float32),
        "count": jax.random.randint(key, (), 0, 99, np.int32),
    }


def compute_expected(n_runs, seed=4):
    return jax.vmap(lambda i: experiment(jax.random.fold_in(jax.random.key(seed), i)))(
        jnp.arange(n_runs)
    )


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), actual, expected)


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 8}, {"progress": True}])
def test_run_i_has_key_i(options):
    assert_same(jboot.simulate(4, experiment, 77, **options), compute_expected(77))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_any_mesh_gives_the_same_runs(kind):
    mesh = jax.make_mesh((4,), ("devices",), (kind,), devices=jax.devices("cpu"))
    assert_same(jboot.simulate(4, experiment, 13, mesh=mesh), compute_expected(13))
    with jax.set_mesh(mesh):
        actual = jboot.simulate(4, experiment, 3, mesh=mesh)
    assert_same(actual, compute_expected(3))


def test_coverage_counts_hits_width_and_failures():
    result = jboot.coverage([[0, 0], [2, 0], [np.nan, 0]], [[2, 2], [4, 4], [np.nan, 2]], 1)
    assert (result.hits, result.width, result.n_failed) == pytest.approx((4 / 6, 2.5, 1))
    assert result.hits_error == pytest.approx(np.std([1, 0.5, 0.5], ddof=1) / 3**0.5)


def test_checkpoint_extends_and_shortens_without_rewriting(tmp_path):
    jboot.simulate(4, experiment, 10, 4, checkpoint=tmp_path)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert_same(jboot.simulate(4, experiment, 25, 7, checkpoint=tmp_path), compute_expected(25))
    assert_same(jboot.simulate(4, experiment, 6, checkpoint=tmp_path), compute_expected(6))
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    runs, stored = jboot.load_checkpoint(tmp_path)
    assert runs.tolist() == list(range(25))
    assert_same(stored["['draws']"], compute_expected(25)["draws"])


def create_scaled_experiment(factor):
    return lambda key: jax.random.normal(key, (2,)) * factor


@pytest.mark.parametrize(
    ("key", "other", "message"),
    [
        (5, create_scaled_experiment(np.ones(2)), "another key"),
        (4, create_scaled_experiment(np.array([1, 1.0001])), "another experiment"),
        (4, experiment, "another experiment"),
    ],
)
def test_mismatched_checkpoint_raises_value_error(tmp_path, key, other, message):
    jboot.simulate(4, create_scaled_experiment(np.ones(2)), 4, checkpoint=tmp_path)
    jboot.simulate(4, create_scaled_experiment(np.ones(2)), 5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=message):
        jboot.simulate(key, other, 8, checkpoint=tmp_path)


def test_format_1_from_other_versions_opens_if_its_runs_reproduce(tmp_path):
    header = {
        "format": 1,
        "key": [0, 4],
        "start": 0,
        "program": {"digest": "0", "jax": "0.1", "jboot": "0.1.0"},
        "layout": [["['count']", [], "int32"], ["['draws']", [3], "float32"]],
    }
    path, runs = tmp_path / "runs-0000000000-0000000006.npz", compute_expected(6)
    np.savez(path, header=json.dumps(header), leaf0=runs["count"], leaf1=runs["draws"])
    assert_same(jboot.simulate(4, experiment, 6, checkpoint=tmp_path), runs)
    assert list(tmp_path.iterdir()) == [path]
    np.savez(path, header=json.dumps(header), leaf0=runs["count"], leaf1=-runs["draws"])
    with pytest.raises(ValueError, match="other results"):
        jboot.simulate(4, experiment, 6, checkpoint=tmp_path)


def shorten_array_header(data):
    """Flip one bit of the last array's header length, which shifts its values by 2 bytes."""
    index = data.rindex(b"\x93NUMPY") + 8
    return data[:index] + bytes([data[index] ^ 2]) + data[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:100],
        lambda data: data[:-220] + b"?" * 9 + data[-211:],
        shorten_array_header,
    ],
)
def test_damaged_chunk_is_recomputed(tmp_path, damage):
    jboot.simulate(4, experiment, 3000, 1000, checkpoint=tmp_path)  # more than one read buffer
    path = sorted(tmp_path.iterdir())[1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert_same(
            jboot.simulate(4, experiment, 3000, 750, checkpoint=tmp_path), compute_expected(3000)
        )
    assert len(jboot.load_checkpoint(tmp_path)[0]) == 3000


def test_full_disk_keeps_finished_chunks(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and len(list(tmp_path.glob("runs-*"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        jboot.simulate(4, experiment, 20, 4, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(jboot.simulate(4, experiment, 20, 4, checkpoint=tmp_path), compute_expected(20))


def test_killed_run_resumes(tmp_path):
    code = "import jax, jboot, sys; "
    code += "jboot.simulate(4, jax.random.normal, 10**5, 5, checkpoint=sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as process:
        while process.poll() is None and len(list(tmp_path.glob("runs-*"))) < 3:
            time.sleep(0.01)
        process.kill()
    assert len(jboot.load_checkpoint(tmp_path)[0]) >= 15
    (tmp_path / ".killed.partial").touch()
    resumed = jboot.simulate(4, jax.random.normal, 5000, 1000, checkpoint=tmp_path)
    assert not list(tmp_path.glob(".*"))
    assert_same(resumed, jboot.simulate(4, jax.random.normal, 5000))


def test_changed_variable_is_used_and_never_mixed_with_the_old(tmp_path):
    def draw_shifted(key):
        return mu + jax.random.normal(key)

    mu = 0.0
    old = jboot.simulate(0, draw_shifted, 10, 5, checkpoint=tmp_path / "old")
    mu = 10.0
    with pytest.raises(ValueError, match="another experiment"):
        jboot.simulate(0, draw_shifted, 20, 5, checkpoint=tmp_path / "old")
    for directory in (None, tmp_path / "new"):
        assert_same(jboot.simulate(0, draw_shifted, 10, 5, checkpoint=directory), old + 10)


def test_checkpoint_written_by_release_0_1_opens_and_extends(tmp_path):
    def with_bfloat16(key):
        coarse = jax.random.uniform(key, (), np.float32).astype(jnp.bfloat16)
        return experiment(key) | {"coarse": coarse}

    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    expected = jboot.simulate(4, with_bfloat16, 12)
    for count in (8, 12):
        runs, stored = jboot.load_checkpoint(tmp_path)
        assert runs.tolist() == list(range(count)) and stored["['coarse']"].dtype == jnp.bfloat16
        for name, leaf in expected.items():
            assert_same(stored[f"['{name}']"].astype(float), leaf[:count].astype(float))
        jboot.simulate(4, with_bfloat16, 12, 4, checkpoint=tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("changed", [[1000, 0.9], [1000.1, 0.1]])
def test_another_version_rechecks_each_component(changed, tmp_path, monkeypatch):
    def create_centred_experiment(centre, zero=0):
        return lambda key: jnp.array(centre) + jax.random.normal(key, (2,)) / 10 + zero

    jboot.simulate(4, create_centred_experiment([1000, 0.1]), 6, checkpoint=tmp_path)
    monkeypatch.setattr(checkpoint, "__version__", "9.9")
    with pytest.raises(ValueError, match="other results"):
        jboot.simulate(4, create_centred_experiment(changed), 8, checkpoint=tmp_path)
    assert (
        len(
            jboot.simulate(
                4, create_centred_experiment([1000, 0.1], np.zeros(2)), 8, checkpoint=tmp_path
            )
        )
        == 8
    )


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (lambda x, how: jax.lax.round(x, how), list(jax.lax.RoundingMethod)),
        (lambda x, how: jnp.take(x, jnp.array([5]), mode=how), ["fill", "clip"]),
        (lambda x, how: jax.lax.integer_pow(x, how), [np.int64(2), np.int64(3)]),
    ],
)
def test_digest_covers_every_parameter_type(function, settings, tmp_path):
    def run_simulation(how):
        jboot.simulate(
            4, lambda k: function(jax.random.normal(k, (2,)), how), 2, checkpoint=tmp_path
        )

    run_simulation(settings[0])
    with pytest.raises(ValueError, match="code or constants differ"):
        run_simulation(settings[1])


def test_checkpoint_of_another_backend_extends(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "get_backend", lambda _: "other")
        jboot.simulate(4, lambda key: jax.random.normal(key) + 0, 2, checkpoint=tmp_path)
    actual = jboot.simulate(4, jax.random.normal, 3, checkpoint=tmp_path)
    assert_same(actual, jboot.simulate(4, jax.random.normal, 3))
    assert len(list(tmp_path.iterdir())) == 2


def test_extending_a_simulation_compiles_nothing(tmp_path, compilations):
    jboot.simulate(4, experiment, 10, checkpoint=tmp_path)
    before = compilations()
    results = [jboot.simulate(4, experiment, n, checkpoint=tmp_path) for n in (11, 700, 30_000)]
    assert compilations() == before
    assert_same(results[-1], compute_expected(30_000))


def test_changed_array_inside_custom_root_is_rejected(tmp_path):
    def run_simulation(table):
        def solve_root(key):
            solve = jax.jit(lambda _: (table * jax.random.normal(key, (2,))).sum())
            return jax.lax.custom_root(
                lambda z: z - solve(z), 0.0, lambda _, z: solve(z), lambda g, y: y
            )

        return jboot.simulate(4, solve_root, 4, checkpoint=tmp_path)

    assert_same(run_simulation(np.ones(2)), run_simulation(np.ones(2)))
    with pytest.raises(ValueError, match="code or constants differ"):
        run_simulation(np.array([1, 1.00001]))


def test_change_behind_a_callback_is_rejected(tmp_path):
    def run_experiment(key):
        draw = jax.random.normal(key)
        return jax.pure_callback(lambda x: x + shift, draw, draw, vmap_method="expand_dims")

    shift = 0
    jboot.simulate(4, run_experiment, 4, checkpoint=tmp_path)
    shift = 1
    with pytest.raises(ValueError, match="other results"):
        jboot.simulate(4, run_experiment, 4, checkpoint=tmp_path)


def test_directory_is_synced_after_each_rename(tmp_path, monkeypatch):
    file_counts = []
    monkeypatch.setattr(
        storage, "_sync_directory", lambda path: file_counts.append(len(list(path.glob("*.npz"))))
    )
    jboot.simulate(4, experiment, 8, 4, checkpoint=tmp_path)
    assert file_counts == [1, 2]


def test_one_of_two_concurrent_writers_succeeds(tmp_path, monkeypatch):
    load, both, outcomes = checkpoint.Checkpoint.load_results, threading.Barrier(2), {}
    monkeypatch.setattr(
        checkpoint.Checkpoint, "load_results", lambda *a: (load(*a), both.wait(60))[0]
    )

    def run_simulation(factor):
        try:
            outcomes[factor] = jboot.simulate(
                4, create_scaled_experiment(np.full(2, factor)), 8, 2, checkpoint=tmp_path
            )
        except ValueError as error:
            assert "being written by another experiment" in str(error)

    threads = [threading.Thread(target=run_simulation, args=(factor,)) for factor in (1.0, 2.0)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    (winner,) = outcomes.values()
    assert_same(jboot.load_checkpoint(tmp_path)[1][""], winner)


def test_transient_read_error_renames_no_file(tmp_path, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    jboot.simulate(4, experiment, 8, 4, checkpoint=tmp_path)
    files = set(tmp_path.iterdir())
    monkeypatch.setattr(Path, "read_bytes", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        jboot.simulate(4, experiment, 8, 4, checkpoint=tmp_path)
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_arrays_and_contexts_of_the_users_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))

    def sorted_noise(centre, key):
        return jnp.sort(centre + jax.random.normal(key, (4,)))

    def closing_over(centre, key=4):
        return jboot.simulate(
            key, lambda k: (centre + jax.random.normal(k, (4,))).std(), 6, mesh=mesh
        )

    plain = np.arange(4.0)
    sharded = jax.device_put(plain, jax.NamedSharding(mesh, jax.P("a")))
    expected = jboot.simulate(4, jax.tree_util.Partial(sorted_noise, plain), 6)
    for context in (contextlib.nullcontext, lambda: jax.set_mesh(mesh)):
        with context():
            bound = jax.tree_util.Partial(sorted_noise, sharded)
            assert_same(jboot.simulate(4, bound, 6, mesh=mesh), expected)
            for centre in (sharded, jnp.arange(4.0)):
                assert_same(closing_over(centre), expected.std(axis=1))
                assert_same(np.asarray(jax.jit(closing_over)(centre, 4)), expected.std(axis=1))


def test_gradients_flow_through_a_mesh():
    def mean_square(scale, mesh):
        return jboot.simulate(4, lambda k: (scale * jax.random.normal(k)) ** 2, 8, mesh=mesh).mean()

    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    assert jax.grad(mean_square)(2.0, mesh) == pytest.approx(mean_square(2.0, None), 1e-5)


def test_interrupt_cancels_pending_segments(request):
    """Counts segments, not seconds. The loop makes the run seem long."""
    started = []

    def record_call(value):
        started.append(value)
        if len(started) == 3:
            signal.raise_signal(signal.SIGINT)
        return value

    def run_long_loop(key):
        value = jax.lax.fori_loop(0, 10**5, lambda _, v: jnp.sin(v), jax.random.normal(key))
        return jax.pure_callback(record_call, value, value, vmap_method="expand_dims")

    # A process that was started in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with pytest.raises(KeyboardInterrupt), jax.default_device(jax.devices("cpu")[0]):
        jboot.simulate(0, run_long_loop, 10**5)
    assert_same(jboot.simulate(4, experiment, 20_000), compute_expected(20_000))
    assert len(started) < 30 and sum(map(len, started)) < 10**4


WORKER = """
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
address, rank, directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jboot
mesh = jax.make_mesh((jax.device_count(),), ("devices",))
runs = jboot.simulate(4, jax.random.normal, 11, 2, mesh=mesh, checkpoint=f"{directory}/checkpoint")
boot = jboot.bootstrap(4, jboot.stats.mean, np.arange(9.0), 11, mesh=mesh)
own = jboot.simulate(4, jax.random.normal, 11, 2, mesh=mesh, checkpoint=f"{directory}/disk{rank}")
times, grid = lambda key, a: a * jax.random.normal(key), {"a": [1.0, 2.0]}
cells = jboot.simulate(4, times, 11, 2, mesh, checkpoint=f"{directory}/grid{rank}", grid=grid)
np.save(f"{directory}/{rank}.npy", [runs, boot.replicates, own, cells[0], cells[1] / 2])
try:
    jboot.simulate(4, jax.random.normal, 11, 2, mesh=mesh, checkpoint=f"{directory}/foreign{rank}")
except ValueError:
    sys.exit(0)
sys.exit(1)
"""


@pytest.mark.slow
def test_two_processes_of_which_one_has_older_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "__version__", "0.0")
    jboot.simulate(4, lambda key: jax.random.normal(key) + 0, 4, checkpoint=tmp_path / "disk0")
    jboot.simulate(5, jax.random.normal, 4, checkpoint=tmp_path / "foreign1")
    jboot.simulate(
        4,
        lambda key, a: a * jax.random.normal(key),
        4,
        checkpoint=tmp_path / "grid1",
        grid={"a": [2.0]},
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(rank), tmp_path])
        for rank in range(2)
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    alone = [
        jboot.simulate(4, jax.random.normal, 11),
        jboot.bootstrap(4, jboot.stats.mean, np.arange(9.0), 11).replicates,
        *[jboot.simulate(4, jax.random.normal, 11)] * 3,
    ]
    for rank in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), alone, 1e-6)
