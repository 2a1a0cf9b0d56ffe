"""The bytes by which a process grows, from before loading a library to a long answer's end."""

import sys

import numpy as np
import psutil

import tvm_droplet

PROMPT, TOKENS = 1792, 256


def main() -> None:
    before = psutil.Process().memory_info().rss
    library = tvm_droplet.load(sys.argv[1])
    state, tokens, most = library.new_state(), np.arange(PROMPT)[None], 0
    for _ in range(1 + TOKENS):
        (logits,) = library.run(["logits"], {"input_ids": tokens}, state=state, last_only=True)
        tokens, most = logits.argmax(-1), max(most, psutil.Process().memory_info().rss)
    print(most - before)


if __name__ == "__main__":
    main()
