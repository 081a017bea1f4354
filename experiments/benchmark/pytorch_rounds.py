"""Serve a PyTorch round, either eagerly or as one CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from experiments.benchmark.work import Serve, Work

Round = Callable[[], Tensor]


def _captured(play: Round) -> Round:
    """The whole round as one launch, with no Python between its kernels."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        play()  # cuDNN cannot choose its kernels during a capture
    with torch.cuda.graph(graph, stream=stream):
        loss = play()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def serve_rounds(serve: Serve, play: Round, work: Work, device: torch.device) -> None:
    """`play` trains for one round in place, and returns its mean loss without waiting for it."""

    @functools.cache  # in the repeat that warms up, when the worker has the GPU to itself
    def prepared() -> Round:
        return _captured(play) if work.layout == "graph" else play

    def repeat() -> float:
        return float([prepared()() for _ in range(work.rounds)][-1])

    serve(repeat, version=f"PyTorch {torch.__version__}", device=device.type)
