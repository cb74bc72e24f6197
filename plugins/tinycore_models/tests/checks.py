"""What the tests of every architecture and format assert."""

import json

import numpy as np
import torch

TOKENS = np.random.default_rng(0).integers(0, 258, 24).tolist()


def assert_same_logits(model, reference, ends, tolerance=2e-4):
    """Feeds TOKENS in pieces that stop at each of `ends`."""
    expected = reference(torch.tensor([TOKENS])).logits[0].numpy()
    for start, end in zip([0, *ends], ends):
        logits = model(TOKENS[start:end], start).numpy()
        np.testing.assert_allclose(logits, expected[end - 1], rtol=tolerance, atol=tolerance)


def result(run, *arguments):
    status, out, err = run("--json", *arguments)
    assert status == 0, err
    return json.loads(out)


def failure(run, *arguments):
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1), err
    assert "traceback" not in err
    return err


def greedy(reference, prompt, count):
    found = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return found[0, len(prompt) :].tolist()


def configure(folder, encoding="utf-8", **changes):
    settings = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps(settings), encoding)
