"""Trains a small transformer on the characters of a text, saves it, and samples from it.

    python examples/char_transformer.py --steps 1000 --save model.safetensors

Run again with more steps, it resumes from that file to the very losses of an unbroken run.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import trange

from tinycore import Tensor, TinyJit, nn


class Block:
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = parts[0].scaled_dot_product_attention(parts[1], parts[2], is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2)).dropout(self.dropout)
        return x + self.down(self.up(self.norm2(x)).gelu()).dropout(self.dropout)


class Transformer:
    def __init__(
        self,
        letters: int,
        context: int = 64,
        width: int = 128,
        heads: int = 4,
        layers: int = 4,
        dropout: float = 0.1,
    ) -> None:
        self.context = context
        self.letter, self.place = nn.Embedding(letters, width), nn.Embedding(context, width)
        self.blocks = [Block(width, heads, dropout) for _ in range(layers)]
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, letters)

    def __call__(self, ids: Tensor) -> Tensor:
        x = self.letter(ids) + self.place.weight[: ids.shape[1]]
        return self.output(self.norm(x.sequential(self.blocks)))


@Tensor.train()
def train_step(model: Transformer, optimizer: nn.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = model(x).sparse_categorical_crossentropy(y).backward()
    nn.optim.clip_grad_norm_(optimizer.params, 1.0)
    optimizer.step()
    return loss


def train(
    model: Transformer, text: str, steps: int, file: Path | None = None, batch: int = 32
) -> list[float]:
    """Train until `steps` have been taken in all, and return the losses of this run."""
    if len(text) <= model.context:
        raise ValueError(f"the text has {len(text)} characters; it needs over {model.context}")
    ids = {letter: i for i, letter in enumerate(sorted(set(text)))}
    data, about = Tensor([ids[letter] for letter in text]), {"letters": "".join(ids)}
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=2e-3)
    warm_up = nn.optim.LinearLR(optimizer, start_factor=0.1, total_iters=50)
    random = Tensor.get_rng_state()
    state = {"model": model, "optimizer": optimizer, "schedule": warm_up, "random": random}
    if file is not None and file.exists():
        if nn.state.safe_load_metadata(file)[2].get("__metadata__") != about:
            raise ValueError(f"{file} was not trained on a text with these characters")
        nn.state.load_state_dict(state, nn.state.safe_load(file))
        Tensor.set_rng_state(random)

    @TinyJit
    def step() -> Tensor:
        starts = Tensor.randint(batch, 1, high=len(text) - model.context)
        window = data[starts + Tensor.arange(model.context + 1)]
        loss = train_step(model, optimizer, window[:, :-1], window[:, 1:])
        warm_up.step()
        return loss

    losses, done = [], int(warm_up.count)
    for i in (bar := trange(done + 1, steps + 1, initial=done, total=max(steps, done))):
        losses.append(float(step()))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if file is not None and (i % 100 == 0 or i == steps):
            random.assign(Tensor.get_rng_state())
            nn.state.safe_save(nn.state.get_state_dict(state), file, about)
    return losses


def sample(model: Transformer, text: str, length: int, temperature: float = 0.8) -> str:
    """Go on from the first character of `text`."""
    letters = sorted(set(text))

    @TinyJit
    def draw(window: Tensor, last: Tensor) -> Tensor:
        return (model(window)[0, last] / temperature).softmax().multinomial()

    ids = [letters.index(text[0])]
    for _ in range(length):
        recent = ids[-model.context :]
        window = Tensor([recent + [0] * (model.context - len(recent))])
        ids.append(int(draw(window, Tensor(len(recent) - 1))))
    return "".join(letters[i] for i in ids[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="UTF-8; by default, Python's own help pages")
    parser.add_argument("--steps", type=int, default=1000, help="in all, with those of past runs")
    parser.add_argument("--save", type=Path, help="the file to save to and resume from")
    parser.add_argument("--sample", type=int, default=400, help="how many characters to sample")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else "".join(topics.values())
        Tensor.manual_seed(0)
        model = Transformer(len(set(text)))
        train(model, text, arguments.steps, arguments.save)
    except UnicodeDecodeError:
        sys.exit(f"error: {arguments.text} is not UTF-8 text")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    encoding = sys.stdout.encoding
    print(sample(model, text, arguments.sample).encode(encoding, "replace").decode(encoding))
