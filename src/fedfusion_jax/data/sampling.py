"""Ways to turn proportions into whole numbers of examples, without drawing until one fits."""

import numpy as np

NOBODY = -1  # the owner of an example that no client holds


def apportion(weights: np.ndarray, total: int, rng: np.random.Generator) -> np.ndarray:
    """Split `total` in proportion to integer `weights`, each share rounded up or down at random.

    The arithmetic is exact, so no share exceeds its weight while `total <= weights.sum()`.
    """
    running = np.cumsum(weights, dtype=np.int64)
    if total == 0:
        return np.zeros_like(running)
    cuts = (running * total + rng.integers(running[-1])) // running[-1]
    return np.diff(cuts, prepend=0)


def apportion_logits(
    logits: np.ndarray, total: np.ndarray | int, rng: np.random.Generator
) -> np.ndarray:
    """Split `total` (...,) in proportion to the softmax of `logits` (..., shares)."""
    running = np.cumsum(np.exp(logits - logits.max(-1, keepdims=True)), -1)
    totals = np.asarray(total)[..., None]
    cuts = np.floor(running / running[..., -1:] * totals + rng.random(totals.shape))
    return np.diff(np.minimum(cuts, totals).astype(np.int64), prepend=0)


def dirichlet_logits(
    concentration: np.ndarray | float, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Logits whose softmax over the last axis is a Dirichlet draw.

    Gamma(a) is Gamma(a + 1) * U^(1/a). Its logarithm stays finite for the small concentrations at
    which the draws themselves underflow to zero.
    """
    alpha = np.clip(concentration, 1e-100, 1e100)
    return np.log(rng.standard_gamma(alpha + 1, shape)) - rng.standard_exponential(shape) / alpha


def fill_equally(
    logits: np.ndarray, size: int, supply: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Counts (clients, classes) that follow each client's label mix and sum to `size` a client.

    A class in too much demand is rationed in proportion, and its clients make up the difference
    from the rest of their mix. Every pass but the last uses up a class.
    """
    counts = np.zeros(logits.shape, np.int64)
    supply = supply.copy()
    lacking = np.full(len(logits), size)
    while (short := np.flatnonzero(lacking)).size:
        stocked = np.flatnonzero(supply)
        block = np.ix_(short, stocked)
        wanted = apportion_logits(logits[block], lacking[short], rng)
        for column in np.flatnonzero(wanted.sum(0) > supply[stocked]):
            wanted[:, column] = apportion(wanted[:, column], supply[stocked[column]], rng)
        counts[block] += wanted
        lacking[short] -= wanted.sum(1)
        supply[stocked] -= wanted.sum(0)
    return counts


def shuffled_by(keys: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The rows sorted by `keys`, in random order among equals."""
    rows = rng.permutation(len(keys))
    return rows[np.argsort(keys[rows], kind="stable")]


def sample_strata(strata: np.ndarray, quotas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`quotas[s]` random rows of each stratum `s`, sorted by stratum."""
    rows = shuffled_by(strata, rng)
    sizes = np.bincount(strata, minlength=len(quotas))
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rows[rank < np.repeat(quotas, sizes)]


def deal(strata: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's owner, when client `k` gets `counts[k, s]` random rows of stratum `s`."""
    stratum, client = np.nonzero(counts.T)
    owner = np.full(len(strata), NOBODY)
    owner[sample_strata(strata, counts.sum(0), rng)] = np.repeat(client, counts[client, stratum])
    return owner


def hold_out(y: np.ndarray, client: np.ndarray | None, examples: int, seed: int) -> np.ndarray:
    """A mask of `examples` rows, in proportion to each class and, within it, to each client.

    Every class keeps an example, so `examples` is at most the rows less the classes.
    """
    sizes = np.bincount(y)
    spare = np.cumsum(np.maximum(sizes - 1, 0))
    quotas = np.diff((spare * examples + spare[-1] // 2) // spare[-1], prepend=0)
    # NumPy freezes RandomState's stream, so a test set outlasts an upgrade.
    shuffle = np.random.RandomState(seed % 2**32).permutation(len(y))
    rows = np.lexsort((shuffle, y) if client is None else (shuffle, client, y))
    held = np.zeros(len(y), bool)
    for members, quota in zip(np.split(rows, np.cumsum(sizes)[:-1]), quotas, strict=True):
        if quota:
            held[members[(2 * np.arange(quota) + 1) * len(members) // (2 * quota)]] = True
    return held
