"""Train a small network on labels of which 30% are corrupted, and a classifier on flipped ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jboot

random = np.random.default_rng(0)
x, test_x = random.uniform(-3, 3, 400), np.linspace(-3, 3, 200)
y = np.sin(2 * x) + 0.1 * random.normal(size=400)
y[:120] = random.uniform(1, 6, 120)
start = [random.normal(size=32), random.normal(size=32) * 2, np.zeros(32), 0.0]


def network(parameters, x):
    slopes, offsets, outputs, level = parameters
    return level + jnp.tanh(x[:, None] * slopes[None] + offsets[None]) @ outputs


LOSSES = {
    "squared": lambda r: jnp.mean(r**2),
    "Huber": lambda r: optax.huber_loss(r, delta=0.2).mean(),
    "LWS": lambda r: jboot.lws_loss(r, jboot.RankWeights(0, 0, 0.68), temperature=0.1) / len(r),
}
for name, loss in LOSSES.items():
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, 3000))

    def step(state, _, loss=loss, optimiser=optimiser):
        parameters, moments = state
        gradient = jax.grad(lambda p: loss(y - network(p, x)))(parameters)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(parameters, updates), moments), None

    (trained, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), length=3000)
    error = jnp.sqrt(jnp.mean((network(trained, test_x) - np.sin(2 * test_x)) ** 2))
    print(f"{name:8} root mean squared error against the truth: {error:.3f}")

# A logistic classifier, for which a tenth of the rows lie far out with the wrong label.
direction = np.array([6.0, -6, 3, 0, 0])
features = random.normal(size=(5400, 5))
labels = (features @ direction + random.logistic(size=5400) > 0).astype(float)
features[:40, 0], labels[:40] = features[:40, 0] + 4, 0


def trimmed(coef, t):
    losses = optax.sigmoid_binary_cross_entropy(coef[0] + features[:400] @ coef[1:], labels[:400])
    return jboot.lws_loss(losses=losses, rank_weights=jboot.RankWeights(0, 0, t), temperature=0.1)


adam = optax.adam(0.05)


def descend(state, t):
    coef, moments = state
    updates, moments = adam.update(jax.grad(trimmed)(coef, t), moments)
    return (coef + updates, moments), None


for kept in (1.0, 0.85):
    # Trim gradually: an untrained classifier's largest losses say nothing about the labels.
    levels = jnp.maximum(jnp.linspace(1, 1 - (1 - kept) * 4 / 3, 400), kept)
    (coef, _), _ = jax.lax.scan(descend, (jnp.zeros(6), adam.init(jnp.zeros(6))), levels)
    wrong = (coef[0] + features[400:] @ coef[1:] > 0) != labels[400:]
    print(f"cross-entropy of the best {kept:4.0%} of rows: test error {wrong.mean():.3f}")
