"""The arguments of `load` that only some sources take."""

import dataclasses

from fedfusion_jax import defaults
from fedfusion_jax.data.study import FILL, MISSING
from fedfusion_jax.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class TableOptions:
    label_column: str = defaults.LABEL_COLUMN
    client_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    text_column: str | None = None
    categorical_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    decimal: str | None = None
    columns: tuple[str, ...] = ()
    missing: str = FILL
    missing_values: tuple[str, ...] = ()
    image_size: int | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        if self.missing not in MISSING:
            hint = suggest(str(self.missing), MISSING)
            raise InputError(f"missing cannot be {self.missing!r}. {hint}")

    def allow(self, source: object, *usable: str) -> None:
        """Refuse every option that was given, other than the `usable` ones."""
        given = {f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}
        if unusable := sorted(given - set(usable)):
            raise InputError(f"{', '.join(unusable)} cannot apply to {source}. Leave it out.")
