import itertools

import numpy as np
import pytest

from experiments import convergence
from fedfusion_jax import InputError
from fedfusion_jax.fusion import convergence_bound

CONSTANTS = {
    "local_steps": 3,
    "smoothness": 4.0,
    "convexity": 2.0,
    "gradient_bound": 5.0,
    "gradient_variance": 8.0,
    "diameter": 3.0,
    "component_weights": [0.75, 0.25],
}


def test_the_bound_matches_a_hand_calculation():
    # A = η(4·2²·5 + 0.625·8 + 2·5) + 2·3·5 + 4·3² = 95η + 66, and (E + 1)Γ²/2 = 18.
    # η = 0.2, T = 7: 4/10 · (85/2 + 18) = 24.2.
    assert convergence_bound(7, learning_rate=0.2, **CONSTANTS) == pytest.approx(24.2)
    # η = 2/(2(T + 3)). T = 7: 4/10 · (75.5/2 + 18). T = 97: 4/100 · (66.95/2 + 18).
    assert convergence_bound([7, 97], **CONSTANTS) == pytest.approx([22.3, 2.059])


@pytest.mark.parametrize("convexity", [-1.0, 0.0, 5.0])
def test_the_bound_refuses_a_convexity_it_does_not_cover(convexity):
    with pytest.raises(InputError, match="0 < τ ≤ L"):
        convergence_bound(7, **CONSTANTS | {"convexity": convexity})


def test_the_problems_constants_and_gap_match_brute_force():
    problem = convergence.make_problem()
    centres, curvatures, weights, noise = problem
    constants, rng = problem.constants(), np.random.default_rng(0)
    corners = np.array(list(itertools.product([-1, 1], repeat=8)))
    variances = (curvatures * rng.uniform(-noise, noise, (100_000, 1, 8))).var(0).sum(1)
    norms = np.square(curvatures * (corners[:, None] - centres)).sum(2) + variances
    assert constants["gradient_variance"] == pytest.approx(variances.max(), rel=0.01)
    assert constants["gradient_bound"] == pytest.approx(norms.max(), rel=0.01)
    assert constants["diameter"] == pytest.approx(np.linalg.norm(corners[0] - corners[-1]))

    def objective(w):
        return weights @ (curvatures * (w - centres) ** 2).sum(1) / 2

    for w in rng.uniform(-1, 1, (3, 8)):
        assert problem.gap(w) == pytest.approx(objective(w) - objective(problem.optimum))


def test_without_noise_the_simulator_follows_a_plain_loop():
    problem = convergence.make_problem()._replace(noise=0.0)
    w, expected = np.ones(8), []
    for first in range(1, 31, 3):
        local = np.tile(w, (5, 1))
        for t in range(first, first + 3):
            gradient = problem.curvatures * (local - problem.centres)
            local = np.clip(local - 2 / (t + 3) * gradient, -1, 1)
        w = problem.weights @ local
        expected.append(w)
    found = convergence.trajectories(problem, local_steps=3, steps=30, seeds=1)
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


def test_with_noise_the_gap_matches_the_asymptotic_variance_of_sgd():
    # At the rate β/t, a coordinate of curvature h and gradient variance σ² has the variance
    # β²σ²/((2βh − 1)t).
    problem = convergence.make_problem()
    curvature = problem.weights @ problem.curvatures
    variance = problem.weights**2 @ problem.curvatures**2 * problem.noise**2 / 3
    expected = (curvature / 2 * 4 * variance / (4 * curvature - 1)).sum() / 256
    curve = convergence.measure(problem, local_steps=1, steps=256, seeds=128)
    assert curve["gap"][-1] == pytest.approx(expected, rel=0.15)
    assert curve["rate"] == pytest.approx(-1, abs=0.15)


def test_the_fit_recovers_a_known_power():
    horizons = np.geomspace(10, 1000, 9)
    gaps = np.array([[1.0], [2.0], [7.0]]) * horizons**-1.5
    assert convergence.fit_rate(horizons, gaps) == pytest.approx([-1.5] * 3)
