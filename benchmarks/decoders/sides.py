"""Greedy generation, by our library and by the peers, behind the same few calls."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tvm_droplet
from benchmarks.common.kept import THREADS
from tvm_droplet.frontend.onnx.sessions import open_session
from tvm_droplet.targets.telemetry import switch_off_telemetry

#: Whisper's tokens that ask for an English transcript without times, and the one that ends it.
_TRANSCRIBE, _END = [50258, 50259, 50359, 50363], 50257
_MOST_TOKENS = 224
Transcriber = Callable[[np.ndarray], list[int]]


class Ours:
    def __init__(self, library: Path) -> None:
        self._library = tvm_droplet.load(library)
        self._state, self._token = self._library.new_state(), np.zeros((1, 1), "int64")

    def prompt(self, tokens: np.ndarray) -> None:
        self._state.reset()
        self._read(tokens[None].astype("int64"))

    def next_token(self) -> None:
        self._read(self._token)

    def rewind(self, length: int) -> None:
        self._state.truncate(length)

    def _read(self, tokens: np.ndarray) -> None:
        feeds = {"input_ids": tokens}
        (logits,) = self._library.run(["logits"], feeds, state=self._state, last_only=True)
        self._token = logits.argmax(-1)


class Genai:
    """It keeps one generator, as ours keeps one state, so that neither waits for new memory."""

    def __init__(self, folder: Path, context: int) -> None:
        switch_off_telemetry()
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": THREADS}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = genai.Model(config)
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=context, min_length=context, do_sample=False)
        self._generator = genai.Generator(self._model, settings)

    def prompt(self, tokens: np.ndarray) -> None:
        self._generator.rewind_to(0)
        self._generator.append_tokens(tokens.astype("int32"))
        self._generator.generate_next_token()  # only picks one

    def next_token(self) -> None:
        self._generator.generate_next_token()

    def rewind(self, length: int) -> None:
        self._generator.rewind_to(length)


def our_transcriber(encoder: Path, decoder: Path) -> Transcriber:
    listen, write = map(tvm_droplet.load, (encoder, decoder))
    state = write.new_state()

    def transcribe(features: np.ndarray) -> list[int]:
        state.reset()
        feeds = {"input_ids": [_TRANSCRIBE], "encoder_hidden_states": listen(features)}
        tokens: list[int] = []
        while len(tokens) < _MOST_TOKENS and _END not in tokens[-1:]:
            (logits,) = write.run(["logits"], feeds, state=state, last_only=True)
            tokens.append(int(logits.argmax()))
            feeds = {"input_ids": np.array([tokens[-1:]])}
        return tokens

    return transcribe


def their_transcriber(folder: Path) -> Transcriber:
    """With the two decoders that are not merged, which spares it a branch."""
    names = "encoder_model", "decoder_model", "decoder_with_past_model"
    listen, first, later = (open_session(folder / f"{name}.onnx", THREADS) for name in names)
    pasts = {
        x: [y.name.replace("present", "past_key_values") for y in x.get_outputs()[1:]]
        for x in (first, later)
    }

    def transcribe(features: np.ndarray) -> list[int]:
        (heard,) = listen.run(None, {"input_features": features})
        session, feeds = (
            first,
            {"input_ids": np.array([_TRANSCRIBE]), "encoder_hidden_states": heard},
        )
        tokens: list[int] = []
        caches: dict[str, np.ndarray] = {}
        while len(tokens) < _MOST_TOKENS and _END not in tokens[-1:]:
            logits, *presents = session.run(None, feeds)
            tokens.append(int(logits[0, -1].argmax()))
            caches |= zip(pasts[session], presents, strict=True)
            session, feeds = later, {"input_ids": np.array([tokens[-1:]]), **caches}
        return tokens

    return transcribe
