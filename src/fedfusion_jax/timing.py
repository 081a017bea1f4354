"""Parts that decide when a round ends, as in `fedavg(..., timing=timing.deadline(30))`.

The clients' times come from `federate(..., profiles=)`. Without a part, a round lasts as long as
its slowest client.
"""

from fedfusion_jax.core.types import Scalar
from fedfusion_jax.errors import InputError, require_count, require_range
from fedfusion_jax.round.stages import Timing

__all__ = ["asynchronous", "deadline"]


def deadline(deadline: Scalar | None = None, over_select: float = 1.0) -> Timing:
    """Ends a round after `deadline` seconds, or once a cohort has replied; late work is lost.

    The sampler chooses `over_select` times a cohort (Bonawitz et al., arXiv 1902.01046).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4, profiles="lognormal")
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), timing=ff.timing.deadline(30))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(f"{info.seconds:.1f}")
    8.0
    """
    require_range("over_select", over_select, 1, 100)
    if deadline is not None:
        require_range("deadline", deadline, 1e-6)
    elif over_select == 1:
        raise InputError("Give a deadline in seconds, or an over_select above 1, such as 1.3.")
    return Timing(deadline, float(over_select))


def asynchronous(concurrency: int | None = None) -> Timing:
    """Keeps `concurrency` clients training, and steps whenever a cohort's worth has replied.

    Each trains the model that was current when it began, and its update is added to the one that
    is current when it arrives (Nguyen et al., arXiv 2106.06639).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=40, profiles="lognormal")
    >>> timing = ff.timing.asynchronous(20)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), timing=timing)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3, clients_per_round=10)
    >>> print(history.staleness)
    [0.  1.  1.1]
    """
    if concurrency is None:
        raise InputError("Say how many clients train at once, as in --concurrency 20.")
    require_count("concurrency", concurrency)
    return Timing(concurrency=concurrency)
