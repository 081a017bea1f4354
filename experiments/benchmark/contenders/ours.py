"""This project, on the devices that its command line would use."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import fedfusion_jax as ff
from experiments.benchmark import encoder
from experiments.benchmark.flax_networks import StockCNN
from experiments.benchmark.work import CLASSES, LEARNING_RATE, MOMENTUM, Job, Serve, Split, Work
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.profiles import Profiles
from fedfusion_jax.engine.devices import configure, return_free_memory
from fedfusion_jax.integrations.huggingface.families import architecture_of
from fedfusion_jax.models.stock_transformer import StockTransformer

Program = Callable[..., Any]


def _algorithm(work: Work) -> ff.Algorithm:
    built_in = {"mlp": ff.models.MLP, "cnn": ff.models.CNN, "resnet18": ff.models.ResNet18}
    built_in[encoder.NAME] = partial(
        StockTransformer, architecture_of(encoder.CONFIG, encoder.NAME)
    )
    module = (built_in | {"stock-cnn": StockCNN})[work.model](CLASSES)
    dtype = jnp.bfloat16 if work.dtype == "bfloat16" else None
    model = ff.adapt(module, dtype=dtype, tuned=False if work.layout == "stock" else None)
    model = ff.lora(model, encoder.RANK) if work.model == encoder.NAME else model
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)
    factory = getattr(ff, work.algorithm.replace("-", "_"))
    if work.concurrency:
        factory = partial(factory, concurrency=work.concurrency)
    return factory(model, optimizer, local_epochs=work.epochs, batch_size=work.batch_size)


def _data(work: Work, split: Split, seed: jax.Array | int) -> ff.FederatedData:
    train = Examples(split.x, split.y, split.index[seed], split.start[seed], split.size[seed])
    data = ff.FederatedData(train, train, split.label_counts[seed])  # nothing is evaluated
    slowness = jax.random.lognormal(jax.random.key(0), shape=(work.clients,))
    return data.replace(profiles=Profiles.of(slowness)) if work.concurrency else data


def _programs(work: Work, placement: ff.Placement) -> tuple[Program, Program]:
    """`(seed, split) -> state`, and `(seed, state, split) -> (state, loss)` for one repeat."""
    algorithm = _algorithm(work)
    play = ff.make_round(algorithm, clients_per_round=work.clients_per_round, placement=placement)

    def begin(seed: jax.Array, split: Split) -> ff.State:
        return ff.init(jax.random.key(seed), algorithm, _data(work, split, seed))

    def advance(seed: jax.Array, state: ff.State, split: Split) -> tuple[ff.State, jax.Array]:
        data = _data(work, split, seed)
        state, info = jax.lax.scan(lambda state, _: play(state, data), state, length=work.rounds)
        return state, info.train_loss[-1]

    return begin, advance


def _over_seeds(program: Program, seeds: NamedSharding, batched: int) -> Program:
    """Map the first `batched` arguments over seeds, which are split over the devices."""

    def on_device(*arguments: Any) -> Any:
        def one(own: Any) -> Any:
            return program(*own, arguments[-1])

        if jax.default_backend() == "cpu":
            return jax.lax.map(one, arguments[:-1])
        return jax.vmap(one)(arguments[:-1])

    specs = (seeds.spec,) * batched + (PartitionSpec(),)
    return jax.shard_map(
        on_device, mesh=seeds.mesh, in_specs=specs, out_specs=seeds.spec, check_vma=False
    )


def main(job: Job, serve: Serve) -> None:
    configure()
    jax.config.update("jax_compilation_cache_dir", job.cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    work, devices = job.work, jax.devices()
    if jax.default_backend() != "cpu" and work.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    if work.seeds == 1:
        chunk = 1 if work.layout == "looped" else None
        placement = ff.Placement(devices, chunk, replay=work.layout == "replay")
        layout = NamedSharding(placement.mesh, PartitionSpec())
        begin, advance = _programs(work, placement)
        seeds = jax.device_put(0, layout)
    else:
        devices = devices[: max(n for n in range(1, len(devices) + 1) if work.seeds % n == 0)]
        mesh = ff.Placement(devices).mesh
        layout = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
        begin, advance = _programs(work, ff.Placement())
        begin, advance = _over_seeds(begin, layout, 1), _over_seeds(advance, layout, 2)
        seeds = jax.device_put(jnp.arange(work.seeds), layout)
    split = jax.device_put(Split.read(job.split_file), NamedSharding(layout.mesh, PartitionSpec()))

    began = time.perf_counter()
    state = jax.jit(begin, out_shardings=layout)(seeds, split)
    program = jax.jit(advance, out_shardings=layout, donate_argnums=1)
    compiled = program.lower(seeds, state, split).compile()
    return_free_memory()
    compile_s = time.perf_counter() - began

    def repeat() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(compiled(seeds, state, split))
        return float(jax.device_get(loss).mean())

    device = f"{len(devices)} × {devices[0].device_kind}"
    serve(repeat, version=f"JAX {jax.__version__}", device=device, compile_s=compile_s)
