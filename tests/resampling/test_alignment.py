"""Labels, weights and ids stay with their rows."""

import numpy as np
import pandas as pd
import pytest

import jboot
from jboot import schemes, stats

_random = np.random.default_rng(0)
IDS = _random.permutation(np.arange(60) % 12)
FRAME = pd.DataFrame({"g": IDS, "y": _random.normal(size=12)[IDS] + _random.normal(size=60)})
FRAME = FRAME.assign(x=_random.normal(size=60), z=_random.normal(size=60), w=1.0 + IDS)
CALLS = {
    "Cluster": lambda a, b: jboot.bootstrap(0, stats.mean, a.y, 9, schemes.Cluster(b.g)),
    "Stratified": lambda a, b: jboot.bootstrap(0, stats.mean, a[["y"]], 9, schemes.Stratified(b.g)),
    "fit": lambda a, b: jboot.lts(0, a[["x", "z"]], a.y).bootstrap(0, 9, schemes.Cluster(b.g)),
    "mean": lambda a, b: stats.mean(a.y, b.w),
    "quantile": lambda a, b: stats.quantile(a.y, [0.2, 0.4], b.w),
    "loss": lambda a, b: jboot.lws_loss(a.y, weights=b.w),
    "coverage": lambda a, b: jboot.coverage(a.y, b.y + 1, 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_misaligned_indexes_raise_value_error(name):
    with pytest.raises(ValueError, match="pandas indexes of .* disagree"):
        CALLS[name](FRAME.sample(frac=1, random_state=0), FRAME)
    CALLS[name](FRAME, FRAME.set_axis(np.arange(60, dtype=np.int32)))


def test_one_sample_in_a_tuple_is_that_sample():
    y = FRAME.y.to_numpy()
    for wrapped in ((y,), [y], (y.tolist(),)):
        assert jboot.bootstrap(0, stats.median, wrapped).estimate == np.median(y)
    for statistic, data in ((stats.mean, (y, y)), (lambda d: stats.median(d), (y,))):
        with pytest.raises(ValueError, match="tuple of arrays"):
            jboot.bootstrap(0, statistic, data)
