"""From `--attack` and `--attackers` to the `Attack`."""

from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.round.attack import Attack
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.algorithms import options_of
from fedfusion_jax.settings.registry import ATTACKS, look_up


def build_attack(spec: str | None, attackers: int | None) -> Attack | None:
    """The attack that `spec` describes, as in `noise:scale=0.1`; `None` if there is none."""
    if spec == specs.NONE or (spec is None and not attackers):
        return None
    if spec is None or attackers is None:
        raise InputError("Give --attack with --attackers, as in --attack sign-flip --attackers 2.")
    try:
        name, typed = specs.split(spec)
        factory = look_up("attack", name, ATTACKS)
        known = options_of(factory)
        for option in sorted(typed.keys() - known.keys()):
            hint = suggest(option, known) if known else "This attack has none."
            raise InputError(f"There is no option {option!r}. {hint}")
        attack = factory(attackers, **typed) if callable(factory) else None
        if not isinstance(attack, Attack):
            raise InputError("It must be a function (attackers) that returns an attacks.Attack.")
    except InputError as error:
        raise InputError(f"--attack {spec}: {error}") from None
    return attack
