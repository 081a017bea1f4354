"""A run's settings: one table gives the flags, the TOML keys, their defaults and their checks."""

import dataclasses
from typing import Any

from fedfusion_jax import defaults
from fedfusion_jax.data import study
from fedfusion_jax.data.forms import FORMS
from fedfusion_jax.settings import pretrained
from fedfusion_jax.settings.registry import ALGORITHMS, AUGMENTATIONS, MODELS, PARTS

CLIENTS = 10
TRACED = ("lr", "momentum", "weight_decay")
"""The clients' optimiser's settings. They are traced, and an algorithm may have its own."""
ROUNDS_BY_THE_CLOCK = 1_000_000
"""The default of `rounds` if `seconds` ends the run."""


def _setting(default: Any, kind: type, group: str, text: str, **rules: Any) -> Any:
    metadata = {"kind": kind, "group": group, "help": text, **rules}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that decides a run's results."""

    dataset: str = _setting(
        "digits",
        str,
        "data",
        "digits, a TFDS name, or a file or folder of arrays, tables, images or text",
    )
    task: str = _setting(
        study.CLASSIFICATION, str, "data", "what is predicted", choices=study.TASKS
    )
    partition: str | None = _setting(
        None,
        str,
        "data",
        f"such as {'; '.join(FORMS.values())}",
        unset="natural if the data names its clients, else iid",
    )
    clients: int | None = _setting(
        None, int, "data", "how many there are", unset=f"the partition's own, else {CLIENTS}"
    )
    examples_per_client: int | None = _setting(
        None, int, "data", "exact, or the mean where sizes differ", unset="as many as possible"
    )
    validation: int | None = _setting(
        None, int, "data", "for tuning: test on so many held-out training examples instead"
    )
    label_column: str = _setting(defaults.LABEL_COLUMN, str, "data", "the column to predict")
    label_threshold: float | None = _setting(
        None, float, "data", "predict whether the label is above this number"
    )
    client_column: str | None = _setting(
        None, str, "data", "the column of client ids", unset="client, if there is one"
    )
    group_column: str | None = _setting(
        None,
        str,
        "data",
        "rows with one value stay on one side of every split",
        unset="a patient's or another subject's id that repeats",
    )
    time_column: str | None = _setting(None, str, "data", "test each site on its latest rows")
    text_column: str | None = _setting(None, str, "data", "use only this column, as token ids")
    categorical_columns: tuple[str, ...] = _setting(
        (), str, "data", "columns to read as categories", many=True
    )
    ignore_columns: tuple[str, ...] = _setting((), str, "data", "columns to leave out", many=True)
    columns: tuple[str, ...] = _setting(
        (), str, "data", "the names for a table without a header", many=True
    )
    missing: str = _setting(
        study.FILL, str, "data", "what to do about a table's gaps", choices=study.MISSING
    )
    missing_values: tuple[str, ...] = _setting(
        (), str, "data", "codes for a missing value, such as -200", many=True, numbers=True
    )
    classes: tuple[str, ...] = _setting(
        (), str, "data", "the classes; rows of any other are left out", many=True, numbers=True
    )
    public_data: str | None = _setting(
        None, str, "data", "public examples to fit the encoding on, under privacy"
    )
    decimal: str | None = _setting(None, str, "data", "a table's decimal mark", choices=(".", ","))
    test_fraction: float | None = _setting(
        None,
        float,
        "data",
        "the share to hold out if the data has no test set",
        unset=str(study.TEST_FRACTION),
        below=1,
    )
    folds: int | None = _setting(
        None, int, "data", "cross-validate: test on each of so many parts of every site in turn"
    )
    fold: int | None = _setting(None, int, "data", "run only this one of them", unset="all")
    holdout_clients: tuple[str, ...] = _setting(
        (), str, "data", "sites that never train, and are scored as unseen", many=True
    )
    sequence_length: int | None = _setting(
        None,
        int,
        "data",
        "the tokens in an example, for next-token or a pretrained model",
        unset=f"that of the rows, or {study.SEQUENCE_LENGTH} for a continuous text",
    )
    image_size: int | None = _setting(None, int, "data", "resize images to this height and width")
    data_dir: str | None = _setting(None, str, "data", "where TFDS keeps its data")

    model: str = _setting(
        "mlp",
        str,
        "model",
        f"{', '.join(MODELS)} or file.py:Name; or a pretrained transformer, as hf://OWNER/NAME "
        "or a folder",
    )
    norm: str = _setting(
        defaults.NORM,
        str,
        "model",
        "normalisation layers",
        choices=("batch", "group", "layer", "none"),
    )
    loss: str | None = _setting(None, str, "model", "file.py:name", unset="cross-entropy")
    dtype: str = _setting(
        "float32",
        str,
        "model",
        "the compute type; weights stay in float32",
        choices=("float32", "bfloat16"),
    )
    precision: str | None = _setting(
        None,
        str,
        "model",
        "of float32 products on an accelerator; highest is true float32",
        unset="the fastest: TF32 on a GPU, bfloat16 on a TPU",
        choices=("default", "high", "highest"),
    )
    init_from: str | None = _setting(
        None,
        str,
        "model",
        "the first model: a safetensors file, an earlier run's folder or hf://OWNER/NAME",
        unset="random weights",
    )
    init_data: str | None = _setting(
        None,
        str,
        "model",
        "under privacy, declare that the first model's training data is public",
        unset="compared with the run's data",
        choices=("public",),
    )
    trainable: tuple[str, ...] = _setting(
        (), str, "model", "patterns of the arrays that train, if not all of them do", many=True
    )
    lora: int | None = _setting(
        None, int, "model", "train only the output layer, and adapters of this rank"
    )
    lora_layers: tuple[str, ...] = _setting(
        (), str, "model", "patterns of the dense layers that get adapters, if not all", many=True
    )

    algorithm: tuple[str, ...] = _setting(
        ("fedavg", "fedfusion"),
        str,
        "training",
        f"one or more of {', '.join(ALGORITHMS)} or file.py:name, each with options as in "
        f"fedprox:mu=0.1,norm_stats=pooled; its parts are {', '.join(PARTS)}",
        many=True,
    )
    seeds: tuple[int, ...] = _setting((0,), int, "training", "one run for each", many=True, least=0)
    rounds: int = _setting(40, int, "training", "communication rounds, unless seconds is given")
    clients_per_round: int | None = _setting(
        None, int, "training", "the size of a cohort", unset="all"
    )
    online: float | None = _setting(
        None,
        float,
        "training",
        "the chance that a client can be reached in a round",
        unset="always",
        most=1,
    )
    local_epochs: int = _setting(
        defaults.LOCAL_EPOCHS, int, "training", "passes over a client's examples a round"
    )
    batch_size: int = _setting(defaults.BATCH_SIZE, int, "training", "examples in a local step")
    optimizer: str = _setting(
        "sgd",
        str,
        "training",
        f"the clients', by default {pretrained.OPTIMIZER} for a pretrained transformer",
        choices=("sgd", "adam", "adamw"),
    )
    lr: float = _setting(
        0.01,
        float,
        "training",
        f"the clients' learning rate; for a pretrained transformer {pretrained.WHOLE_RATE}, or "
        f"{pretrained.LORA_RATE} with lora",
    )
    momentum: float = _setting(0.9, float, "training", "SGD's momentum, or Adam's b1", below=1)
    weight_decay: float = _setting(
        0.0, float, "training", "added to the gradient, or by adamw to the step"
    )
    schedule: str = _setting(
        "constant",
        str,
        "training",
        "the learning rate over rounds: constant, cosine:ROUNDS, exponential:FACTOR or "
        "step:ROUNDS,FACTOR",
    )
    augment: str = _setting("none", str, "training", "of images", choices=("none", *AUGMENTATIONS))
    eval_every: int = _setting(
        defaults.EVAL_EVERY, int, "training", "test every so many rounds, and after the last"
    )
    eval_from: int = _setting(1, int, "training", "test no earlier round, unless it is the last")
    metric: tuple[str, ...] = _setting(
        (), str, "training", "further test metrics, each as file.py:name", many=True
    )
    attack: str | None = _setting(
        None,
        str,
        "training",
        "label-flip, random-labels, sign-flip, noise, alie, ipm, mimic or file.py:name, with "
        "options as in noise:scale=0.1",
        unset="none",
    )
    attackers: int = _setting(
        0, int, "training", "how many clients attack; the seed picks them", least=0
    )

    profiles: str | None = _setting(
        None,
        str,
        "clock",
        "the clients' devices: equal, lognormal:sigma=1, groups:1,1,5 or a table",
    )
    deadline: float | None = _setting(
        None, float, "clock", "the simulated seconds after which a round ends"
    )
    over_select: float | None = _setting(
        None, float, "clock", "invite so many times a cohort, and use the first replies"
    )
    concurrency: int | None = _setting(
        None, int, "clock", "the clients that train at once, in asynchronous rounds"
    )
    seconds: float | None = _setting(
        None, float, "clock", "end with the first round that reaches this simulated time"
    )

    options: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, hash=False)
    """Each algorithm's options beyond those that were typed, once they have been resolved."""


FIELDS = {field.name: field for field in dataclasses.fields(Config) if field.metadata}


def default_text(name: str) -> str:
    """What a setting is when it is not given, for the help and the manual."""
    default = FIELDS[name].default
    if default is None:
        return FIELDS[name].metadata.get("unset", "")
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
