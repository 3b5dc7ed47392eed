"""llama.cpp itself, running a whole GGUF model through its C interface, as llama-bench does."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.bench.peers import ggml_library
from qkernels.bench.peers.common import imported


@dataclass(frozen=True)
class Llama:
    api: Any
    context: Any
    vocabulary: int
    detail: str

    def _decode(self, ids: list[int]) -> np.ndarray:
        """The logits of the last."""
        tokens = (self.api.llama_token * len(ids))(*ids)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(ids))):
            raise Unsupported("llama.cpp could not decode")
        logits = self.api.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.vocabulary,))

    def _steps(self, ids: list[int], prompt: int) -> Iterator[np.ndarray]:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        yield self._decode(ids[:prompt])
        for token in ids[prompt:]:
            yield self._decode([token])

    def logits(self, ids: list[int], prompt: int) -> Tensor:
        """Of the prompt's last token, and of each after it."""
        return torch.stack([torch.tensor(row) for row in self._steps(ids, prompt)])

    def times(self, ids: list[int], prompt: int) -> tuple[float, float]:
        """Seconds for the prompt, and for each token after it."""
        start = time.perf_counter()
        stamps = [time.perf_counter() for _ in self._steps(ids, prompt)]
        return stamps[0] - start, (stamps[-1] - stamps[0]) / (len(stamps) - 1)


@contextmanager
def running(path: Path, tokens: int, threads: int) -> Iterator[Llama]:
    """On the CPU, with its own defaults: repacked weights, flash attention and a float16 cache."""
    ggml_library.library()
    api, detail = imported("llama_cpp", "llama-cpp-python")
    api.llama_log_set(ctypes.cast(ggml_library.QUIET, api.llama_log_callback), None)
    api.llama_backend_init()
    with ExitStack() as stack:
        wanted = api.llama_model_default_params()
        wanted.n_gpu_layers = 0
        if not (model := api.llama_model_load_from_file(bytes(path), wanted)):
            raise Unsupported("llama.cpp does not load this GGUF file")
        stack.callback(api.llama_model_free, model)
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = tokens
        settings.n_threads = settings.n_threads_batch = threads
        if not (context := api.llama_init_from_model(model, settings)):
            raise Unsupported("llama.cpp makes no context for this model")
        stack.callback(api.llama_free, context)
        yield Llama(
            api, context, api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), detail
        )
