"""Measure the gap that Theorem 1 bounds, on a problem whose constants are known exactly."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import fedfusion_jax as ff
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.types import Anatomy, Model

ROOT = Path(__file__).resolve().parents[1]
LOCAL_STEPS = (1, 4, 16, 64)
FIXED_RATE = 0.2
FIXED_RATE_LOCAL_STEPS = 16

Record = dict[str, Any]


class Problem(NamedTuple):
    """Client m has the loss ½ Σ_j h_mj (w_j − c_mj − ξ_j)², for w in the box [−1, 1]^d.

    ξ is drawn afresh at each step, uniformly from [−noise, noise]^d.
    """

    centres: np.ndarray  # c, (clients, d), inside the box
    curvatures: np.ndarray  # h, (clients, d)
    weights: np.ndarray  # π, (clients,)
    noise: float

    @property
    def optimum(self) -> np.ndarray:
        return self.weights @ (self.curvatures * self.centres) / (self.weights @ self.curvatures)

    def gap(self, w: np.ndarray) -> np.ndarray:
        """f(w) − f(w*), where f = Σ π_m f_m."""
        return np.square(w - self.optimum) @ (self.weights @ self.curvatures) / 2

    def constants(self) -> Record:
        """The smallest L, G, V and Γ and the largest τ that hold for every client."""
        variances = np.square(self.curvatures).sum(1) * self.noise**2 / 3
        steepest = np.square(self.curvatures * (1 + np.abs(self.centres))).sum(1)
        return {
            "smoothness": float(self.curvatures.max()),
            "convexity": float(self.curvatures.min()),
            "gradient_bound": float((steepest + variances).max()),
            "gradient_variance": float(variances.max()),
            "diameter": 2 * self.centres.shape[1] ** 0.5,
            "component_weights": self.weights.tolist(),
        }


def make_problem() -> Problem:
    """Five clients whose optima and curvatures both differ, so that local steps drift."""
    rng = np.random.default_rng(0)
    centres = rng.uniform(-0.8, 0.8, (5, 8))
    curvatures = rng.permuted(np.tile(np.linspace(1, 4, 8), (5, 1)), axis=1)
    return Problem(centres, curvatures, np.array([0.4, 0.25, 0.2, 0.1, 0.05]), noise=1.0)


def _model(problem: Problem) -> Model:
    """Its one output is the loss of an example, which holds a client's c and h."""

    def init(key: jax.Array, x: jax.Array) -> Record:
        # The optimiser's state restarts each round, so the step count travels with the weights.
        params = {"w": jnp.ones(x.shape[-1]), "steps": jnp.zeros(())}
        return {"params": params, "batch_stats": {}}

    def predict(variables: Record, x: jax.Array) -> jax.Array:
        return (x[:, 1] * jnp.square(variables["params"]["w"][None] - x[:, 0])).sum(1) / 2

    def train(variables: Record, x: jax.Array, mask: jax.Array, key: jax.Array, _: None) -> Any:
        noise = problem.noise * jax.random.uniform(key, x[:, 0].shape, minval=-1)
        return predict(variables, x.at[:, 0].add(noise)), {}

    return Model(init, train, predict, lambda outputs, y: outputs, lambda x: Anatomy(()))


def _projected_sgd(
    convexity: float, local_steps: int, fixed_rate: float | None
) -> optax.GradientTransformation:
    """Step t, from 1, has the rate 2/(τ(t + E)) or `fixed_rate`, and ends inside the box."""

    def update(grads: Record, params: Record) -> Record:
        step = jnp.round(params["steps"]) + 1
        rate = fixed_rate or 2 / (convexity * (step + local_steps))
        move = jnp.clip(-rate * grads["w"], -1 - params["w"], 1 - params["w"])
        return {"w": move, "steps": step - params["steps"]}

    return optax.stateless(update)


def trajectories(
    problem: Problem, local_steps: int, steps: int, seeds: int, fixed_rate: float | None = None
) -> np.ndarray:
    """The global model after each round of the simulator: `(seeds, rounds, d)`."""
    clients = jnp.arange(len(problem.weights))
    x = jnp.stack([problem.centres, problem.curvatures], 1)
    one_each = Examples(x, jnp.zeros_like(clients), clients, clients, jnp.ones_like(clients))
    data = ff.FederatedData(one_each, one_each, one_each.size[:, None])
    algorithm = ff.fedavg(
        _model(problem),
        _projected_sgd(problem.constants()["convexity"], local_steps, fixed_rate),
        local_epochs=local_steps,
        batch_size=1,
        aggregator=lambda cohort: jnp.asarray(problem.weights)[cohort.ids],
    )
    play = ff.make_round(algorithm, placement=ff.Placement(chunk=len(clients)))

    def advance(state: ff.State, _: None) -> tuple[ff.State, jax.Array]:
        state, _ = play(state, data)
        return state, state.variables["params"]["w"]

    def run(seed: jax.Array) -> jax.Array:
        state = ff.init(jax.random.key(seed), algorithm, data)
        return jax.lax.scan(advance, state, length=steps // local_steps)[1]

    return np.asarray(jax.jit(jax.vmap(run))(jnp.arange(seeds)), float)


def fit_rate(horizons: np.ndarray, gaps: np.ndarray) -> tuple[float, float, float]:
    """The p in mean gap ∝ horizon^p, and its 95% bootstrap interval over the rows of `gaps`."""
    draws = np.random.default_rng(0).integers(len(gaps), size=(2000, len(gaps)))
    means = np.vstack([gaps.mean(0), gaps[draws].mean(1)])
    slopes = np.polyfit(np.log(horizons), np.log(means).T, 1)[0]
    return slopes[0], *np.percentile(slopes[1:], [2.5, 97.5])


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def measure(
    problem: Problem, local_steps: int, steps: int, seeds: int, fixed_rate: float | None = None
) -> Record:
    """One curve at log-spaced rounds, and its rate over the last sixteenfold growth of T."""
    rounds = np.unique(np.geomspace(1, steps // local_steps, 48).round().astype(int))
    w = trajectories(problem, local_steps, steps, seeds, fixed_rate)[:, rounds - 1]
    taken, gaps = rounds * local_steps, problem.gap(w)
    late = taken >= steps / 16
    rate, *interval = _rounded(fit_rate(taken[late] + local_steps, gaps[:, late]))
    bound = ff.fusion.convergence_bound(
        taken, local_steps=local_steps, learning_rate=fixed_rate, **problem.constants()
    )
    by_size = problem._replace(weights=np.full_like(problem.weights, 1 / len(problem.weights)))
    return {
        "local_steps": local_steps,
        "fixed_rate": fixed_rate,
        "rate": rate,
        "rate_interval": interval,
        "steps": taken.tolist(),
        "gap": _rounded(gaps.mean(0)),
        "gap_standard_error": _rounded(gaps.std(0, ddof=1) / seeds**0.5),
        "bound": _rounded(bound),
        "fedavg_objective_gap": _rounded(by_size.gap(w).mean(0)),
    }


def plot(results: Record) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)

    def draw(axes: Any, curve: Record, colour: str, label: str) -> None:
        gap, error = np.array(curve["gap"]), 2 * np.array(curve["gap_standard_error"])
        axes.loglog(curve["steps"], gap, color=colour, label=f"{label}: rate {curve['rate']:.2f}")
        axes.fill_between(curve["steps"], gap - error, gap + error, color=colour, alpha=0.25, lw=0)
        axes.loglog(curve["steps"], curve["bound"], "--", color=colour)

    colours = dict(zip(LOCAL_STEPS, ("#0072B2", "#009E73", "#E69F00", "#CC79A7"), strict=True))
    for curve in results["curves"]:
        local_steps = curve["local_steps"]
        if curve["fixed_rate"]:
            draw(right, curve, "#D55E00", f"η = {curve['fixed_rate']}")
            continue
        draw(left, curve, colours[local_steps], f"E = {local_steps}")
        if local_steps == FIXED_RATE_LOCAL_STEPS:
            draw(right, curve, colours[local_steps], "η = 2/(τ(t + E))")
            label = "the same run, on FedAvg's objective"
            right.loglog(curve["steps"], curve["fedavg_objective_gap"], "k:", label=label)
    left.set(
        title="The corollary's rate, η = 2/(τ(t + E))", ylabel="f(w) − f(w*)", ylim=(1e-6, None)
    )
    right.set(title=f"Where the gap stops falling (E = {FIXED_RATE_LOCAL_STEPS})")
    for axes in (left, right):
        axes.set_xlabel("T, local steps in all")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower left")
    figure.suptitle(
        f"Dashed: Theorem 1's bound. Solid: the measured gap, mean of {results['seeds']} seeds "
        f"± 2 standard errors.",
        fontsize="medium",
    )
    return figure


def table(results: Record) -> str:
    lines = ["| E | η | Fitted rate (95% interval) | Last gap | Last bound |", "|---" * 5 + "|"]
    for curve in results["curves"]:
        low, high = curve["rate_interval"]
        lines.append(
            f"| {curve['local_steps']} | {curve['fixed_rate'] or '2/(τ(t + E))'} "
            f"| {curve['rate']:.2f} ({low:.2f} to {high:.2f}) "
            f"| {curve['gap'][-1]:.2e} ± {curve['gap_standard_error'][-1]:.1e} "
            f"| {curve['bound'][-1]:.2f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=2**16, help="T; at least 1024")
    parser.add_argument("--seeds", type=int, default=32, help="how many, from 0; at least 2")
    parser.add_argument("--out", type=Path, default=ROOT / "experiments/results/convergence.json")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/images/convergence.png")
    arguments = parser.parse_args()
    if arguments.steps < 1024 or arguments.seeds < 2:
        parser.error("a rate and its spread need at least 1024 steps and 2 seeds")
    problem, size = make_problem(), (arguments.steps, arguments.seeds)
    curves = [measure(problem, local_steps, *size) for local_steps in LOCAL_STEPS]
    curves.append(measure(problem, FIXED_RATE_LOCAL_STEPS, *size, FIXED_RATE))
    results = {"jax": jax.__version__, "seeds": arguments.seeds, **problem.constants()}
    results["curves"] = curves
    for file in (arguments.out, arguments.plot):
        file.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(results) + "\n")
    plot(results).savefig(arguments.plot, dpi=110)
    print(table(results))


if __name__ == "__main__":
    main()
