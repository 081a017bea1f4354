"""From the settings of the simulated clock to an algorithm's timing, and what they rule out."""

from fedfusion_jax import timing
from fedfusion_jax.errors import InputError, refuse_idle
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.stages import Timing
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.config import Config
from fedfusion_jax.settings.registry import plain


def build_timing(config: Config) -> Timing | None:
    """The timing that the run gives every algorithm, if any."""
    if config.deadline is None and config.over_select in (None, 1):
        return timing.asynchronous(config.concurrency) if config.concurrency else None
    if config.concurrency:
        raise InputError(specs.NOT_BOTH)
    return timing.deadline(config.deadline, 1 if config.over_select is None else config.over_select)


def with_timing(algorithm: Algorithm, usual: Timing | None) -> Algorithm:
    """`algorithm`, whose own deadline or over-selection is completed by the run's."""
    own = algorithm.timing
    if own is None or usual is None:
        return algorithm
    if bool(own.concurrency) != bool(usual.concurrency):
        raise InputError(specs.NOT_BOTH)
    deadline = usual.deadline if own.deadline is None else own.deadline
    over_select = usual.over_select if own.over_select == 1 else own.over_select
    return algorithm._replace(timing=own._replace(deadline=deadline, over_select=over_select))


def check_seconds(config: Config, algorithm: Algorithm) -> None:
    """Refuse `seconds` where the clock cannot, or must not, end the run."""
    if config.seconds is None:
        return
    if config.seconds == 0 or config.online == 0:
        raise InputError("--seconds must be above 0, and so must --online, or no time passes.")
    if algorithm.pools_clients:
        raise InputError(
            "It has no clients, and so no clock for --seconds. Run it apart, with --rounds."
        )
    if algorithm.aggregator.private:
        raise InputError(
            "Under --seconds one client's size decides how many rounds there are, which would void "
            "the privacy guarantee. Give --rounds instead."
        )


def check_sampler(config: Config, spec: str, algorithm: Algorithm) -> None:
    """Refuse a typed sampler, or an option of one, if every client trains in every round."""
    if config.clients_per_round or (algorithm.timing and algorithm.timing.concurrency):
        return
    typed = specs.split(spec)[1]
    idle: list[str] = [name for name in ("fatigue", "oversample") if name in typed]
    if plain(str(typed.get("sampler"))) in ("clustered", "balanced"):
        idle.insert(0, f"sampler={typed['sampler']}")
    if idle:
        refuse_idle(
            f"{idle[0]} has nothing to choose, since every client trains in every round. Give "
            f"--clients-per-round, or leave it out."
        )
