"""The clipped and noised mean of client-level differential privacy."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.aggregators import accounting
from fedfusion_jax.aggregators.accounting import Spending
from fedfusion_jax.core import trees
from fedfusion_jax.core.gaussian import sample_normal_like
from fedfusion_jax.core.types import Scalar, Setup, Tree, Variables
from fedfusion_jax.errors import InputError, require_count, require_range, warn
from fedfusion_jax.migrations.privacy_3 import is_guarantee
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.secret import OVER_BUDGET
from fedfusion_jax.round.stages import SumAggregator
from fedfusion_jax.round.views import Total

ADAPTIVE, AUTO, QUANTILE = "adaptive", "auto", 0.5
_MAX_AUTO_DELTA = 1e-5
_FIRST_CLIP, _CLIP_RATE = 0.1, 0.2  # Andrew et al.'s defaults
_COUNT_SHARE = 0.05  # of 1 / noise², which an adaptive clip spends on counting the short updates
_MARGIN = 1 + 1e-5  # for the rounding of a norm
_MOST_ROUNDS = 100_000
_FEW_CLIENTS = 30  # a round, for each unit of noise


def _check(noise: float | None, epsilon: float | None, delta: float, rounds: int | None) -> None:
    if (noise is None) == (epsilon is None):
        raise InputError(
            "Give either noise, as in noise=1.1, or the epsilon to reach, as in epsilon=8. "
            "With noise=0 the updates are only clipped, which is not private."
        )
    for name, value in {"noise": noise, "epsilon": epsilon, "delta": delta}.items():
        if isinstance(value, jax.Array):
            raise InputError(f"{name} is accounted for before the run, so give a Python number.")
    require_range("delta", delta, 1e-9, 1)
    if epsilon is None:
        require_range("noise", noise, 0, 10_000)
        if rounds is not None:
            raise InputError("planned_rounds goes with epsilon, not with noise. Leave it out.")
    elif rounds is None:
        raise InputError("epsilon needs planned_rounds, the number of rounds that it is spent on.")
    else:
        require_range("epsilon", epsilon, 0.05, 1000, closed=True)
        require_count("planned_rounds", rounds)
        require_range("planned_rounds", rounds, 1, _MOST_ROUNDS, closed=True)


def _with_positive_variances(update: Variables, total: Total, least: jax.Array) -> Variables:
    paths = (layer.variance for layer in total.anatomy.norm_layers if layer.variance)
    floors = {path: least - total.asked * trees.at(total.start, path) for path in paths}
    return trees.with_leaves(
        update, {p: jnp.maximum(trees.at(update, p), x) for p, x in floors.items()}
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Mechanism:
    """The settings of `private`, and its steps. A call is the aggregator's `update`."""

    clip: Any
    noise: float | None
    epsilon: float | None
    delta: float
    clip_quantile: Scalar
    planned_rounds: int | None
    noise_seed: int | None
    planned_epsilon: float | None = None  # what the noise is chosen for, if not `epsilon`
    earlier: tuple[Spending, ...] = ()  # what the first model had spent
    is_earlier_private: bool = True  # whether the training before this mechanism has a guarantee
    is_delta_auto: bool = False  # whether `resolve_delta` may lower `delta`

    @property
    def adaptive(self) -> bool:
        return isinstance(self.clip, str)

    @property
    def is_private(self) -> bool:
        """Whether its ε is a guarantee, and not only what a simulation would have spent."""
        is_secret = self.noise_seed is None and all(spending.secret for spending in self.earlier)
        return is_secret and self.is_earlier_private

    def resolve_delta(self, client_count: int) -> "Mechanism":
        """Return the mechanism with an automatic `delta` of at most `0.1 / client_count`."""
        if not self.is_delta_auto:
            return self
        delta = min(_MAX_AUTO_DELTA, float(f"1e-{math.ceil(math.log10(client_count)) + 1}"))
        return dataclasses.replace(self, delta=delta, is_delta_auto=False)

    def noise_at(self, rate: float) -> float:
        """The noise multiplier where a client is drawn with the chance `rate`."""
        if self.noise is not None:
            return self.noise
        epsilon = self.planned_epsilon or self.epsilon
        return accounting.noise_for(epsilon, self.delta, rate, self.planned_rounds, self.earlier)

    def spendings(self, rate: float, rounds: int) -> tuple[Spending, ...]:
        """All that a model has spent after `rounds` rounds."""
        return *self.earlier, Spending(self.noise_at(rate), rate, rounds, self.noise_seed is None)

    def overspent(self, rate: float, rounds: int) -> float | None:
        """The ε after `rounds` rounds if it is past the budget, and otherwise None."""
        if self.epsilon is None:
            return None
        spent = accounting.total_epsilon(self.spendings(rate, rounds), self.delta)
        return spent if spent > self.epsilon else None

    def limit(self, state: Tree) -> jax.Array:
        return _FIRST_CLIP * jnp.exp(state["growth"]) if self.adaptive else jnp.float32(self.clip)

    def init(self, setup: Setup) -> Tree:
        if setup.clients < 2:
            raise InputError("Privacy hides a client among others, and this run has only one.")
        if self.resolve_delta(setup.clients).delta * setup.clients >= 1:
            message = (
                f"delta is {self.delta:g}, which with {setup.clients:,} clients allows one of them "
                f"to be published whole. Leave it out, or set it well below "
                f"{1 / setup.clients:.1g}."
            )
            if self.is_private:
                raise InputError(message)
            warn(message)
        if self.noise_seed is not None:
            warn(
                "With noise_seed, anyone can draw the noise again and subtract it, so the run is "
                "not private, whatever its ε. Leave it out for a model that you will publish."
            )
        spent = jnp.asarray(accounting.divergences(self.earlier), jnp.float32)
        return {"spent": spent, "growth": jnp.zeros((), jnp.float32)}

    def clipped(self, update: Variables, message: Tree, state: Tree) -> tuple[Variables, Tree]:
        """All that a client sends, clipped as one vector, and its vote on the clip.

        The vote leaves the statistics out. Noise in the weights lengthens their update, so a clip
        that followed them would raise its own noise without end.
        """
        both = optax.tree.cast((update, message), jnp.float32)
        length, most = optax.tree.norm(both) * _MARGIN, self.limit(state)
        update, message = optax.tree.scale(most / jnp.maximum(length, most), both)
        short = optax.tree.norm((both[0]["params"], both[1])) * _MARGIN <= most
        return update, (message, jnp.where(short, 0.5, -0.5))

    def _noised(
        self, total: Total, state: Tree, key: jax.Array, noise: float
    ) -> tuple[Tree, jax.Array]:
        """The noised sums of the updates and the messages, and the adaptive clip's next growth."""
        deviation = self.limit(state) * noise / (1 - self.adaptive * _COUNT_SHARE) ** 0.5
        deviations = deviation, deviation, 0.5 * noise / _COUNT_SHARE**0.5
        sums = total.update, *total.message
        # A run with noise_seed claims no privacy, and repeats the same noise in every release.
        sample_noise = sample_normal_like if self.noise_seed is None else optax.tree.random_like
        parts = zip(sums, deviations, sample_noise(key, sums), strict=True)
        update, message, short = (optax.tree.add_scale(*part) for part in parts)
        share = short / total.asked + 0.5
        growth = state["growth"] - self.adaptive * _CLIP_RATE * (share - self.clip_quantile)
        sums = _with_positive_variances(update, total, deviation), message
        return sums, jnp.clip(growth, -20, 20).astype(jnp.float32)

    def __call__(self, total: Total, state: Tree, key: jax.Array) -> tuple[Total, Tree]:
        if self.is_delta_auto:
            return self.resolve_delta(total.population)(total, state, key)
        rate = total.asked / total.population
        noise = self.noise_at(rate)
        if total.asked < _FEW_CLIENTS * noise:
            warn(
                f"With {total.asked} clients a round, a noise of {noise:.2g} will probably drown "
                f"their updates. Raise --clients and --clients-per-round, or lower the noise."
            )
        moved, growth = self._noised(total, state, key, noise)
        after = {"spent": accounting.after_round(state["spent"], rate, noise), "growth": growth}
        rounds = total.round + sum(spending.rounds for spending in self.earlier)
        report: dict[str, Any] = {}
        if self.epsilon is not None:
            over = accounting.epsilon_of(after["spent"], rounds, self.delta) > self.epsilon
            moved, after = trees.select(over, (optax.tree.zeros_like(moved), state), (moved, after))
            report[OVER_BUDGET] = over
        report |= {
            "epsilon": accounting.epsilon_of(after["spent"], rounds, self.delta),
            "delta": self.delta,
            "noise": float(noise),
            "clip": self.limit(state),
            "private": self.is_private and noise >= accounting.MIN_NOISE,
        }
        update, message = moved
        return total._replace(
            update=update, message=message, weight=total.asked, report=report
        ), after

    def aggregator(self) -> SumAggregator:
        return SumAggregator(self.init, self, jnp.ones_like, self.clipped, private=True)


def private(
    clip: Scalar | str = ADAPTIVE,
    noise: float | None = None,
    epsilon: float | None = None,
    delta: float | str = AUTO,
    clip_quantile: Scalar = QUANTILE,
    planned_rounds: int | None = None,
    noise_seed: int | None = None,
) -> SumAggregator:
    """The sum of the clipped updates, plus Gaussian noise, over the expected number of clients.

    From McMahan et al., arXiv 1710.06963. Give it as `privacy=` to any algorithm whose other parts
    keep the guarantee. Clients count alike, and statistics and messages are clipped with the
    parameters. It reports `epsilon` so far, `delta`, `noise`, `clip`, and whether it is
    `private`. The noise and the cohorts come from the operating system, so no two runs are alike.

    Args:
      clip: the greatest length of an update. If `"adaptive"`, it follows a privately estimated
        quantile of their lengths (Andrew et al., arXiv 1905.03871), within the same ε.
      noise: the noise's standard deviation, in units of `clip`.
      epsilon: in place of `noise`, the ε to reach after `planned_rounds`. A round that would pass
        it learns nothing, and reports `over_budget`.
      delta: the δ of (ε, δ). It must be below one over the number of clients. If `"auto"`, it is
        the largest power of ten that is at most both 1e-5 and 0.1 over the number of clients.
      clip_quantile: the share of the updates that an adaptive clip leaves whole.
      planned_rounds: with `epsilon`. On the command line it is the run's first `--rounds`.
      noise_seed: draws the noise and the cohorts from this and the run's seed, so that a simulation
        can be repeated. The run is then not private.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=1000)
    >>> privacy = ff.aggregators.private(clip=0.5, noise=1.1)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), privacy=privacy)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=100))(state, data)
    >>> print(f"{info.epsilon:.2f}")
    1.77
    """
    is_delta_auto = isinstance(delta, str) and delta == AUTO
    max_delta: Any = _MAX_AUTO_DELTA if is_delta_auto else delta
    _check(noise, epsilon, max_delta, planned_rounds)
    adaptive = isinstance(clip, str) and clip == ADAPTIVE
    if not adaptive:
        require_range(f"clip, unless it is {ADAPTIVE},", clip, 1e-8, 10**8)
        if isinstance(clip_quantile, int | float) and clip_quantile != QUANTILE:
            raise InputError(f"clip_quantile needs clip={ADAPTIVE}. Leave out one of the two.")
    require_range("clip_quantile", clip_quantile, 0, 1, closed=True)
    if noise_seed is not None:
        require_count("noise_seed", noise_seed, 0)
        require_range("noise_seed", noise_seed, 0, 2**32)
    settings = clip, noise, epsilon, max_delta, clip_quantile, planned_rounds, noise_seed
    return Mechanism(*settings, is_delta_auto=is_delta_auto).aggregator()


def mechanism_of(algorithm: Algorithm) -> Mechanism | None:
    """The algorithm's privacy, or None if it has none."""
    update = algorithm.aggregator.update
    return update if isinstance(update, Mechanism) else None


def amended(algorithm: Algorithm, **fields: Any) -> Algorithm:
    """`algorithm` with these fields of its `Mechanism` replaced, if it has one."""
    if (mechanism := mechanism_of(algorithm)) is None:
        return algorithm
    return algorithm._replace(aggregator=dataclasses.replace(mechanism, **fields).aggregator())


def after_spending(algorithm: Algorithm, record: Mapping[str, Any] | None) -> Algorithm:
    """`algorithm` with its ε counted on from a saved model's `privacy`, within the same budget."""
    earlier = tuple(Spending(**spending) for spending in record["spent"]) if record else ()
    is_earlier_private = not record or is_guarantee(record)
    return amended(algorithm, earlier=earlier, is_earlier_private=is_earlier_private)
