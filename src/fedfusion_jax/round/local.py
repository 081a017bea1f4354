"""What a client knows during its round, and its local SGD."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core.coupling import bind_mask
from fedfusion_jax.core.objective import aligned, standardise
from fedfusion_jax.core.representation import output_layer, representation
from fedfusion_jax.core.types import SOWN_LOSSES, Anatomy, Frozen, Model, Scalar, Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.batches import Batch, Recipe, Shard, batch_rows, split_client_key
from fedfusion_jax.round.views import Reply
from fedfusion_jax.tasks import TASKS

if TYPE_CHECKING:
    from fedfusion_jax.data.encoding.target import TargetScale
    from fedfusion_jax.round.stages import Client

Schedule = Callable[[jax.Array], Any]
"""`rounds done -> a factor on the updates`"""


class Hooks(NamedTuple):
    """Where a `Client` changes local training. `ClientRule` describes them."""

    loss: Callable[[Any, Tree, "Step"], Any] = lambda outputs, params, local: local.loss(outputs)
    gradient: Callable[[Tree, Tree, "Step"], Tree] = lambda grads, params, local: grads
    update: Callable[[Tree, "Step"], Tree] = lambda updates, local: updates
    finish: Callable[[Reply, "Local"], tuple[Reply, Tree]] = lambda r, local: (r, local.memory)
    """`(reply, local) -> (reply, the client's next state)`, after `Client.update`."""
    tallies: Callable[["Local"], Variables] = lambda local: {}
    """Blank collections, to which the model adds for each example. Their means are a message."""


class Trainer(NamedTuple):
    """How one client trains in one round."""

    optimizer: optax.GradientTransformation
    scale: Scalar  # the schedule's factor on the updates
    recipe: Recipe
    hooks: Hooks
    memory: Tree  # what the hooks are shown; in a chain of clients, the states of them all
    shard: Shard
    key: jax.Array  # of its batches, augmentation and dropout
    frozen: Frozen | None
    relative_size: jax.Array | None  # its examples over the mean client's; None under privacy
    target: "TargetScale | None"  # of a regression, whose loss is reported in its own units


@dataclasses.dataclass(frozen=True)
class Local:
    """What a client knows during its round. Nothing else leads to its examples."""

    id: jax.Array
    key: jax.Array
    round: jax.Array  # () counted from 1
    label_counts: jax.Array  # (classes,) of its training examples
    variables: Variables  # the model that it begins from
    extras: Mapping[str, Tree]  # what else the server sent
    memory: Tree  # its state, from its last round
    model: Model
    anatomy: Anatomy
    trainer: Trainer

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def start(self) -> Tree:
        """The parameters that it begins from."""
        return self.variables["params"]

    @property
    def steps(self) -> jax.Array:
        """How many steps it takes."""
        return self.trainer.recipe.steps(self.trainer.shard.size)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return self.trainer.optimizer

    @property
    def scale(self) -> Scalar:
        """The schedule's factor on this round's steps."""
        return self.trainer.scale

    def train(
        self,
        variables: Variables,
        rule: "Client | None" = None,
        epochs: int | jax.Array | None = None,
        model: Model | None = None,
    ) -> Reply:
        """`variables` after training on the client's examples, from a fresh optimiser state.

        The hooks of `rule`, the `epochs` and the `model` replace the run's.
        """
        trainer = (
            self.trainer._replace(hooks=rule.hooks, memory=self.memory) if rule else self.trainer
        )
        if epochs is not None:
            trainer = trainer._replace(recipe=trainer.recipe._replace(epochs=epochs))
        return _train(variables, self.replace(trainer=trainer, model=model or self.model))

    def fold(self, function: Callable[[Tree, Batch], Tree], first: Tree) -> Tree:
        """The result of `(carry, batch) -> carry` over the client's training examples, in order."""
        return self.trainer.shard.fold_batches(function, first)

    def test(self, variables: Variables) -> jax.Array:
        """The mean loss of `variables` on the client's training examples; 0 if it has none."""
        shard = self.trainer.shard

        def add(sums: jax.Array, rows: jax.Array, mask: jax.Array) -> jax.Array:
            batch = Batch(*shard.examples.take(rows), mask)
            outputs = self.model.predict(variables, batch.x)
            losses = bind_mask(self.model.loss, mask)(outputs, batch.y)
            return sums + jnp.array(_weighted_sums(losses, batch, self.anatomy))

        total, weight = shard.fold(add, jnp.zeros(2))
        return total / jnp.maximum(weight, 1)

    def features(self, variables: Variables, x: jax.Array) -> jax.Array:
        """`(batch, features)`: what the output layer is given for `x`, as in testing."""
        return self._compute_features(lambda own: self.model.predict(own, x), variables)

    def _compute_features(
        self, compute_outputs: Callable[[Variables], jax.Array], variables: Variables
    ) -> jax.Array:
        def run(variables: Variables) -> tuple[jax.Array, Tree]:
            return standardise(compute_outputs(variables), self.trainer.target), ()

        return representation(run, variables, output_layer(self.anatomy, "This client"))[0]


@dataclasses.dataclass(frozen=True)
class Step(Local):
    """What a hook knows within a step: all that its client does, with a `key` for the step."""

    step: jax.Array  # () counted from 0
    batch: Batch
    loss: Callable[[Any], jax.Array]
    """`(outputs) -> (batch,)`: the loss on the batch's labels."""
    objective: Callable[[Tree], jax.Array]
    """`(params) -> ()`: what the step minimises, to be evaluated again at other parameters."""
    batch_features: Callable[[Tree], jax.Array]
    """`(params) -> (batch, features)`: what the output layer is given, as in training."""


def optimizer_step(
    optimizer: optax.GradientTransformation,
    grads: Tree,
    state: Tree,
    params: Tree,
    grad_fn: Callable[..., Tree],
    **values: Any,
) -> tuple[Tree, Tree]:
    """`optimizer.update`, with the further arguments that line searches or SAM ask for."""
    update = optax.with_extra_args_support(optimizer).update
    try:
        return update(grads, state, params, grad=grads, **values)
    except TypeError:  # each refuses the other's
        return update(grads, state, params, grad_fn=grad_fn)


def _weighted_sums(losses: jax.Array, batch: Batch, anatomy: Anatomy) -> tuple[Any, Any]:
    """The sum of the real examples' losses, each by its weight in the task, and of the weights."""
    if jnp.shape(losses) != batch.mask.shape:
        raise InputError(
            f"A client's loss must return one value per example, but gave shape "
            f"{jnp.shape(losses)}. Leave out the mean: padding is masked before averaging."
        )
    weights = batch.mask * TASKS[anatomy.task].weights(batch.y)
    return jnp.where(batch.mask, losses * weights, 0).sum(), weights.sum()


def _train(variables: Variables, local: Local) -> Reply:
    """The loop's length is the client's own step count, so there are no padded steps."""
    optimizer, scale, recipe, hooks, memory, shard, key, frozen, _, target = local.trainer
    recipe.check(len(shard.examples.index))
    seed, noise_key = split_client_key(key)

    def step(number: jax.Array, carry: Tree) -> Tree:
        variables, state, total = carry
        rows, mask = batch_rows(recipe, shard, seed, number)
        x, y = shard.examples.take(rows)
        step_key = jax.random.fold_in(noise_key, number)
        augment_key, dropout_key = jax.random.split(step_key)
        batch = Batch(recipe.augment(augment_key, x) if recipe.augment else x, y, mask)

        def run(variables: Variables) -> Any:
            return local.model.train(variables, batch.x, mask, dropout_key, frozen)

        def features(params: Tree) -> jax.Array:
            return local._compute_features(lambda own: run(own)[0], {**variables, "params": params})

        def objective(params: Tree) -> tuple[jax.Array, Tree]:
            outputs, changed = run({**variables, "params": params})
            loss, weight = _weighted_sums(hooks.loss(outputs, params, now), batch, local.anatomy)
            for sown_losses in jax.tree.leaves(changed.pop(SOWN_LOSSES, ())):
                loss += _weighted_sums(sown_losses, batch, local.anatomy)[0]
            return loss / jnp.maximum(weight, 1), (changed, outputs)

        def gradient_at(params: Tree, _: int) -> Tree:
            return hooks.gradient(jax.grad(now.objective)(params), params, now)

        known: dict[str, Any] = {
            field.name: getattr(local, field.name) for field in dataclasses.fields(Local)
        }
        known |= {"key": jax.random.fold_in(step_key, 2), "memory": memory}
        now = Step(
            **known,
            step=number,
            batch=batch,
            loss=lambda outputs: bind_mask(local.model.loss, mask)(outputs, y),
            objective=lambda params: objective(params)[0],
            batch_features=features,
        )
        params = variables["params"]
        (loss, (changed, outputs)), grads = jax.value_and_grad(objective, has_aux=True)(params)
        values = {"value": loss, "value_fn": now.objective}
        updates, state = optimizer_step(
            optimizer, hooks.gradient(grads, params, now), state, params, gradient_at, **values
        )
        updates = hooks.update(optax.tree.scale(scale, updates), now)
        variables = {**variables, **changed, "params": optax.apply_updates(params, updates)}
        if target:
            shared_outputs = jax.tree.leaves(outputs)[0]  # APFL also returns its mixture's
            losses = TASKS[local.anatomy.task].loss(aligned(shared_outputs, y), y)
            loss = jnp.where(mask, losses, 0).sum() / jnp.maximum(mask.sum(), 1)
        return variables, state, total + (loss * mask.sum()).astype(total.dtype)

    steps, size = recipe.steps(shard.size), shard.size.astype(jnp.float32)
    tallies, seen = hooks.tallies(local), jnp.maximum(recipe.examples(shard.size, steps), 1)
    carry = (variables | tallies, optimizer.init(variables["params"]), jnp.zeros((), jnp.float32))
    variables, _, total = jax.lax.fori_loop(0, steps, step, carry)
    message = optax.tree.scale(1 / seen, {name: variables.pop(name) for name in tallies})
    return Reply(variables, total / seen, steps, size, message)
