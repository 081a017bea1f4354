"""Losses and metrics. Data names its task, and nothing here imports the core."""

from fedfusion_jax.errors import InputError
from fedfusion_jax.tasks.base import Metric, Task
from fedfusion_jax.tasks.classification import CLASSIFICATION
from fedfusion_jax.tasks.multilabel import MULTILABEL
from fedfusion_jax.tasks.next_token import NEXT_TOKEN
from fedfusion_jax.tasks.regression import REGRESSION

__all__ = ["TASKS", "Metric", "Task", "has_classes", "require_classes"]

TASKS = {
    "classification": CLASSIFICATION,
    "multilabel": MULTILABEL,
    "regression": REGRESSION,
    "next-token": NEXT_TOKEN,
}


def has_classes(task: str) -> bool:
    """Whether each example has one class, so that a client has a mix of labels."""
    return task == "classification"


def require_classes(task: str, reader: str, fix: str = "Leave it out") -> None:
    """Refuse a task without classes, on behalf of the part or partition `reader`."""
    if not has_classes(task):
        raise InputError(
            f"{reader} needs one class for each example, but the task is {task}. {fix}."
        )
