"""Modules as users write them. Each takes rows of 4 features and tells 3 classes apart."""

import jax
import jax.numpy as jnp
from flax import linen as nn, nnx

STACKED = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}


class Block(nn.Module):
    train: bool
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, _=None):
        norm = nn.BatchNorm(not self.train, momentum=0.5, axis_name=self.axis_name)
        return x + norm(jnp.tanh(nn.Dense(4)(x))), None


JittedBlock = nn.jit(Block)  # made once, so that Flax keeps its traces between calls


class Lifted(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x, _ = nn.scan(nn.remat(JittedBlock), **STACKED, length=2)(train)(x, None)
        x, _ = JittedBlock(train)(x)
        members = nn.vmap(nn.BatchNorm, **STACKED, in_axes=None, axis_size=2)
        return nn.Dense(3)(jnp.tanh(members(not train)(x)).mean(0))


class Rearranged(nn.Module):
    """BatchNorm on single examples, on time-major steps and on two views joined."""

    @nn.compact
    def __call__(self, x, train):
        shared = dict.fromkeys(("params", "batch_stats"))
        each = nn.vmap(Block, shared, {"params": False}, axis_name="rows")
        x, _ = each(train, "rows")(x)
        x = Block(train)(jnp.stack([x * step / 8 for step in range(8)]))[0].mean(0)
        views, _ = Block(train)(jnp.concatenate([x, -x]))
        return nn.Dense(3)(views[: len(x)] * views[len(x) :] / 30)


class Stateful(nn.Module):
    """Keeps constants, counts and a flag, sows, and has a layer that only training makes."""

    @nn.compact
    def __call__(self, x, train):
        allowed = self.variable("constants", "allowed", lambda: jnp.array([0, 0, -jnp.inf, 0]))
        order = self.variable("constants", "order", lambda: jnp.array([2, 0, 3, 1]))
        steps = self.variable("counters", "steps", lambda: jnp.array(2**24, jnp.int32))
        begun = self.variable("counters", "begun", lambda: jnp.array(False))
        x = nn.softmax(x + allowed.value[None])[:, order.value] * (
            1 + steps.value % 4 + begun.value
        )
        x = nn.SpectralNorm(nn.Dense(4))(x, update_stats=train)
        self.sow("features", "all", x)
        self.sow("features", "last", x, reduce_fn=lambda old, new: new)
        if train:
            steps.value, begun.value = steps.value + 1, jnp.array(True)
            x = nn.Dense(4, name="extra")(x)
        return nn.Dense(3, name="output")(self.perturb("probe", x))


class PartlyFrozen(nn.Module):
    """Takes no mode. Everything named `frozen` is to stay as it is."""

    train: bool = False

    @nn.compact
    def __call__(self, x):
        x, _ = nn.scan(Block, **STACKED, length=2)(False, name="frozen_stack")(x, None)
        x = nn.BatchNorm(True, use_bias=False, use_scale=False, name="frozen_norm")(
            jax.lax.stop_gradient(x)
        )
        gain = jax.lax.stop_gradient(self.param("frozen_gain", nn.initializers.normal(1), (4,)))
        return nn.Dense(3)(Block(self.train)(gain[None] * x)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.dense, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x):
        return x + self.norm(jnp.tanh(self.dense(x)))


class NnxLifted(nnx.Module):
    def __init__(self, rngs):
        self.stack = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.single, self.output = NnxBlock(rngs), nnx.Linear(4, 3, rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        step = nnx.remat(lambda x, block: block(x))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
        x = nnx.vmap(lambda block: block(x))(self.stack).mean(0)
        return self.output(self.single(x))


class Count(nnx.Variable):
    pass


class NnxStateful(nnx.Module):
    def __init__(self, rngs):
        self.frozen_projection = nnx.Variable(rngs.normal((4, 4)))
        self.frozen_block, self.block = NnxBlock(rngs), NnxBlock(rngs)
        self.frozen_block.eval()
        self.steps, self.output = Count(jnp.array(0)), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        x = jax.lax.stop_gradient(self.frozen_block(x @ self.frozen_projection[...]))
        self.sow(nnx.Intermediate, "features", x)
        self.steps[...] += 1
        return self.output(self.block(x) / self.steps[...])


class Noisy(nn.Module):
    """Every source of noise, with a stream of its own under `nn.scan`."""

    @nn.compact
    def __call__(self, x, train):
        def step(module, carry, _):
            masks = nn.Dropout(0.5, deterministic=not train)(jnp.ones((len(carry), 64)))
            noise = jax.random.bernoulli(module.make_rng("noise"), 0.5, masks.shape)
            return carry, jnp.stack([masks > 0, noise])

        _, draws = nn.scan(step, split_rngs={"dropout": True, "noise": True}, length=2)(
            self, x, None
        )
        return draws.reshape(4, len(x), 64).swapaxes(0, 1)


class Attending(nn.Module):
    deterministic_as_written: bool | None = None

    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadAttention(
            1, qkv_features=2, dropout_rate=0.5, deterministic=self.deterministic_as_written
        )
        return nn.Dense(3)(attention(x[..., None])[..., 0])


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(3)(nn.Dropout(0.5)(x, not train))


class DroppingIfItCan(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x * (self.noise(x) if self.has_rng("jitter") else 1))

    def noise(self, x):
        return 1 + jax.random.normal(self.make_rng("jitter"), x.shape)


class NnxAttending(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(
            1, 1, 2, dropout_rate=0.5, decode=False, keep_rngs=False, rngs=rngs
        )

    def __call__(self, x, *, rngs):
        return self.attention(x[..., None], rngs=rngs)[:, :3, 0]
