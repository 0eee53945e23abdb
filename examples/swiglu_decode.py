"""SwiGLU blocks that take one token at a time, captured once in a CUDA graph and replayed."""

from collections.abc import Callable

import numpy as np
from _common import exact_linear, microseconds, normal, relative_error, require_gpu, xp

import fuselt

WIDTH, HIDDEN, BLOCKS, TOKENS = 768, 2048, 4, 16

require_gpu()
weights = [
    (
        # The gate's rows, then the rows that it multiplies.
        normal(2 * HIDDEN, WIDTH, dtype=np.float16, scale=WIDTH**-0.5),
        normal(WIDTH, HIDDEN, dtype=np.float16, scale=0.5 * HIDDEN**-0.5),
    )
    for _ in range(BLOCKS)
]
tokens = normal(TOKENS, WIDTH, dtype=np.float16)

expected = tokens.astype(np.float64)
for up, down in weights:
    gate, value = np.hsplit(exact_linear(expected, up), 2)
    expected += exact_linear(gate / (1 + np.exp(-gate)) * value, down)

with xp.cuda.Stream(non_blocking=True) as stream:
    blocks = [
        (fuselt.Linear(xp.asarray(up), activation="swiglu"), fuselt.Linear(xp.asarray(down)))
        for up, down in weights
    ]
    # A graph replays fixed addresses, so the step works in arrays that outlive it.
    state, hidden = xp.asarray(tokens[:1]), xp.empty((1, HIDDEN), np.float16)

    def step() -> None:
        for up, down in blocks:
            up(state, out=hidden)
            down(hidden, residual=state, out=state)

    step()  # not required, but it lets the layers prepare their weights outside the graph
    stream.begin_capture()
    step()
    graph = stream.end_capture()

    outputs = []
    for token in tokens:
        state.set(token[None])
        graph.launch(stream)
        outputs.append(state.get())
    error = relative_error(np.vstack(outputs), expected)
    print(f"{TOKENS} tokens through {BLOCKS} blocks: relative error {error:.1e} against float64")
    assert error < 3e-3

    first = xp.asarray(tokens[:1])

    def from_the_start(run: Callable[[], None]) -> None:
        state.data.copy_from_device_async(first.data, first.nbytes)  # or the state would overflow
        run()

    direct = microseconds(lambda: from_the_start(step), repeats=50)
    replayed = microseconds(lambda: from_the_start(graph.launch), repeats=50)
    print(f"Each token takes {direct:.1f} us call by call, and {replayed:.1f} us as a graph.")
