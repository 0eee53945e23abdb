"""A Llama language model, such as SmolLM2, whose linear layers are fuselt's."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from _common import ON_GPU, to_host, xp
from _hub import Model
from _smollm_kernels import OnGpu, OnHost, Sizes
from numpy.typing import DTypeLike

import fuselt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 1024  # tokens, the prompt's included


class Block(NamedTuple):
    attention_gain: Any
    qkv: fuselt.Linear
    mix: fuselt.Linear
    mlp_gain: Any
    up: fuselt.Linear
    down: fuselt.Linear
    keys: Any
    values: Any


class LanguageModel:
    """One text at a time. `make_layer` is called like fuselt.Linear, with weights of `dtype`."""

    def __init__(
        self,
        model: Model,
        dtype: DTypeLike,
        make_layer: Callable[..., fuselt.Linear] = fuselt.Linear,
    ) -> None:
        config, dtype = model.config, np.dtype(dtype)
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        head_width, epsilon = width // heads, config["rms_norm_eps"]
        sizes = Sizes(vocabulary, width, heads, key_heads, head_width, CAPACITY)
        self.kernels = OnGpu(sizes, epsilon, dtype) if ON_GPU else OnHost(sizes, epsilon)

        def weight(*names: str, dtype: DTypeLike = dtype) -> Any:
            parts = [model.weights[f"model.{name}.weight"] for name in names]
            return xp.asarray(np.concatenate(parts).astype(dtype))

        def block(at: str) -> Block:
            return Block(
                weight(f"{at}.input_layernorm", dtype=np.float32),
                make_layer(weight(*(f"{at}.self_attn.{part}_proj" for part in "qkv"))),
                make_layer(weight(f"{at}.self_attn.o_proj")),
                weight(f"{at}.post_attention_layernorm", dtype=np.float32),
                make_layer(weight(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"), activation="swiglu"),
                make_layer(weight(f"{at}.mlp.down_proj")),
                xp.empty((key_heads, head_width, CAPACITY), np.float32),
                xp.empty((key_heads, CAPACITY, head_width), np.float32),
            )

        self.table = weight("embed_tokens")
        self.blocks = [block(f"layers.{index}") for index in range(config["num_hidden_layers"])]
        self.last_gain = weight("norm", dtype=np.float32)
        self.head = make_layer(self.table)  # the model ties these two weights
        rates = config["rope_theta"] ** -(np.arange(0, head_width, 2) / head_width)
        angles = np.outer(np.arange(CAPACITY), rates)
        self.turns = xp.asarray(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))

        # A graph replays fixed addresses, so a step works only in arrays that outlive it.
        self.tokens, self.position = xp.zeros(CAPACITY, np.int32), xp.zeros(1, np.int32)
        first = self.blocks[0]
        widths = (width, width, first.qkv.out_features, width, first.up.out_features)
        self.buffers = [xp.empty((CAPACITY, each), dtype) for each in widths]
        self.step_logits = xp.empty((1, vocabulary), np.float32)

    def forward(self, rows: int) -> Any:
        """Return the last hidden states of that many tokens, from `position` on."""
        kernels, position = self.kernels, self.position
        x, normal, qkv, mixed, hidden = (buffer[:rows] for buffer in self.buffers)
        kernels.look_up(self.table, self.tokens, position, out=x)
        for block in self.blocks:
            kernels.normalise(x, block.attention_gain, out=normal)
            block.qkv(normal, out=qkv)
            kernels.attend(qkv, self.turns, position, block.keys, block.values, out=mixed)
            block.mix(mixed, residual=x, out=x)
            kernels.normalise(x, block.mlp_gain, out=normal)
            block.up(normal, out=hidden)
            block.down(hidden, residual=x, out=x)
        kernels.normalise(x, self.last_gain, out=normal)
        return normal

    def read(self, tokens: Sequence[int]) -> Any:
        """Start a new text with these tokens, and return their last hidden states."""
        self.tokens[...] = xp.asarray(np.pad(np.int32(tokens), (0, CAPACITY - len(tokens))))
        self.position.fill(0)
        hidden = self.forward(len(tokens))
        self.position.fill(len(tokens) - 1)  # a step starts from the last token
        return hidden

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Return the logits of what follows each token."""
        return to_host(self.head(self.read(tokens), out_dtype=np.float32))

    def step(self) -> None:
        """Append the likeliest token. The host neither learns it nor waits for it."""
        self.head(self.forward(1), out=self.step_logits, out_dtype=np.float32)
        self.kernels.append_likeliest(self.step_logits, self.tokens, self.position)

    def captured_step(self) -> Callable[[], None]:
        """Return a function that does `step` by replaying a CUDA graph."""
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            self.step()
            return stream.end_capture().launch

    def generate(
        self, prompt: Sequence[int], count: int, step: Callable[[], None]
    ) -> tuple[list[int], float]:
        """Return the `count` tokens that `step` puts after the prompt, and how many a second."""
        if len(prompt) + count > CAPACITY:
            raise ValueError(f"{len(prompt)} + {count} tokens do not fit in {CAPACITY}")
        self.read(prompt)
        to_host(self.position)  # waits, so that the prompt is not timed
        start = time.perf_counter()
        for _ in range(count):
            step()
        tokens = to_host(self.tokens)[len(prompt) :][:count]
        return tokens.tolist(), count / (time.perf_counter() - start)
