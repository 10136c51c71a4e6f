"""Checkpoints that released versions wrote open whole and resume."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jboot
from jboot import schemes, stats
from jboot._simulation.labels import create_label

FIXTURES = Path(__file__).parent


def test_labels_of_public_objects_equal_those_of_release_0_2():
    """A label names a cell's directory, so moving or renaming an object must not change it."""
    expected = json.loads((FIXTURES / "format_1_labels.json").read_text())
    scope = {"jboot": jboot, "functools": functools}
    assert {source: create_label(eval(source, scope)) for source in expected} == expected


def test_grid_of_release_0_2_opens_and_extends(tmp_path):
    def run_experiment(key, statistic, scheme, scale):
        sample = scale * jax.random.normal(key, (12,), np.float32)
        boot = jboot.bootstrap(key, statistic, sample, 20, scheme)
        return boot.standard_error.astype(np.float32)

    shutil.copytree(FIXTURES / "format_1_grid", tmp_path, dirs_exist_ok=True)
    run_indices, stored = jboot.load_checkpoint(tmp_path)
    assert run_indices.tolist() == [0, 1, 2, 3] * 4
    grid = {
        "statistic": [stats.median],
        "scheme": [schemes.MovingBlock(3), schemes.Cluster(np.arange(12) % 4)],
        "scale": jnp.array([0.5, 2.0]),
    }
    results = jboot.simulate(4, run_experiment, 6, 4, checkpoint=tmp_path, grid=grid)
    np.testing.assert_array_equal(np.sort(results[..., :4], None), np.sort(stored[""]))
    np.testing.assert_allclose(results[0, :, 0, 0], [0.16993113, 0.12449325], 1e-6)
    assert len(list(tmp_path.iterdir())) == 4 and len(list(tmp_path.rglob("*.npz"))) == 8
