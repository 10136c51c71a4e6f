"""How often the search finds the minimum, and whether the bootstrap's pool narrows intervals."""

import jax
import numpy as np

import jboot


def draw(seed, n, p, share):
    return jax.device_get(jboot.datasets.contaminated_regression(seed, n, p, share, exact=True))


print("| n, p | fit | reaches the best found | mean excess | worst |\n|---|---|--:|--:|--:|")
for n, p, name in ((60, 10, "lts"), (100, 5, "lts"), (100, 5, "lws"), (500, 10, "lts")):
    excess = []
    for seed in range(30):
        data, estimator = draw(seed, n, p, 0.2), getattr(jboot, name)
        found = np.array([estimator(key, *data).objective for key in range(10)])
        excess.append(found / min(*found, estimator(10, *data, n_starts=8192).objective) - 1)
    excess = np.array(excess)
    cells = f"{np.mean(excess < 1e-5):.0%} | {excess.mean():.3%} | {excess.max():.2%}"
    print(f"| {n}, {p} | `{name}` | {cells} |", flush=True)

print("\n| n | fit | contaminated | width over that from 512 starts: mean | least | greatest |")
print("|--:|---|--:|--:|--:|--:|")
CASES = [(100, 0.2, None), (100, 0.2, 0.7), (100, 0.45, None), (100, 0.45, 0.5), (30, 0.2, None)]
for n, share, t in CASES:
    trimming = 1.0 * (np.arange(n) < (n + 6) // 2)
    weights, ratios = trimming if t is None else jboot.RankWeights(1, 1, t), []
    for seed in range(10, 16):
        X, y = draw(seed, n, 5, share)
        fit = jboot.lws(0, X, y, weights)
        both = [fit.bootstrap(1).replicates, fit.bootstrap(1, n_starts=512).replicates]
        ends = np.quantile(both, [0.05, 0.95], axis=1)
        ratios.append(np.divide(*(ends[1] - ends[0]).mean(axis=1)))
    name = "LTS" if t is None else f"w(1,1,{t})"
    cells = " | ".join(f"{summary(ratios):.3f}" for summary in (np.mean, min, max))
    print(f"| {n} | {name} | {share:.0%} | {cells} |", flush=True)
