"""The direction in which a metric improves. It is declared, and never assumed."""

from fedfusion_jax.errors import InputError

MINIMIZE, MAXIMIZE = DIRECTIONS = "minimize", "maximize"


def resolve_direction(
    metric: str, declared: bool | None, direction: str | None, option: str
) -> bool:
    """Combine a metric's own direction with the one that a user has set.

    Args:
      metric: the metric's name.
      declared: its `lower_is_better`, or None if it has none.
      direction: one of `DIRECTIONS`, or None if the user set none.
      option: how to set `direction`, with `{}` in place of its value.

    Returns:
      Whether lower values are better.

    Raises:
      InputError: if neither gives a direction, or they conflict.
    """
    if direction is not None and direction not in DIRECTIONS:
        raise InputError(f"direction must be {MINIMIZE} or {MAXIMIZE}, not {direction!r:.80}.")
    if declared is None and direction is None:
        raise InputError(
            f"The metric {metric} has no direction, so nothing can be ranked by it. Add "
            f"{option.format(MINIMIZE)} or {option.format(MAXIMIZE)}, or define it as "
            f"ff.Metric(function, lower_is_better=True) or with lower_is_better=False."
        )
    if declared is not None and direction not in (None, MINIMIZE if declared else MAXIMIZE):
        raise InputError(
            f"{option.format(direction)} conflicts with the metric {metric}, for which "
            f"{'lower' if declared else 'higher'} is better. Leave it out."
        )
    return direction == MINIMIZE if declared is None else bool(declared)
