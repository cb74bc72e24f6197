import json
import os
import shutil
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from checks import configure, failure, greedy, result
from gguf_files import save_gguf

COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def reference(make_model):
    return make_model()


def test_the_default_is_greedy_and_the_stream_is_the_prompt_and_the_text(run, reference, tokenizer):
    found = result(run, "--max-tokens", "8", "the é")
    assert found["tokens"] == greedy(reference, tokenizer.encode("the é").ids, 8)
    assert found["text"] == tokenizer.decode(found["tokens"])
    assert found["prefill_tokens_per_s"] > 0 < found["decode_tokens_per_s"]
    assert len(found) == 4
    _, out, err = run("--max-tokens", "8", "the é")
    assert out == f"the é{found['text']}\n"
    assert "tokens/s" in err


def test_a_seed_repeats_a_sample(run):
    def sample(seed):
        return result(run, "--temperature", "2", "--top-p", "0.9", "--seed", seed, "a")["tokens"]

    assert sample("1") == sample("1") != sample("2")


def test_an_empty_prompt_begins_a_text(run, reference):
    assert result(run, "--max-tokens", "3", "")["tokens"] == greedy(reference, [257], 3)


def test_the_end_of_text_stops_and_is_not_printed(run, reference, tokenizer, tmp_path):
    tokens = greedy(reference, tokenizer.encode("abc").ids, 8)
    configure(tmp_path, eos_token_id=[tokens[-1]])
    kept = tokens[: tokens.index(tokens[-1]) + 1]
    found = result(run, "abc")
    assert (found["tokens"], found["text"]) == (kept, tokenizer.decode(kept[:-1]))


@pytest.mark.parametrize("length", [20, 24])
def test_a_full_context_stops_with_a_note(run, length):
    status, out, err = run("--json", "a" * length)
    assert (status, len(json.loads(out)["tokens"])) == (0, 25 - length)
    assert "context of 24 tokens is full" in err


def test_files_as_editors_save_them_and_an_old_tokenizer_are_read(run, tokenizer, tmp_path):
    arguments = "--max-tokens", "4", "the<|endoftext|>é"
    expected = result(run, *arguments)["tokens"]
    configure(tmp_path, "utf-8-sig")
    tokenizer.enable_padding(length=20)
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    assert result(run, *arguments)["tokens"] == expected
    (tmp_path / "tokenizer.json").unlink()
    tokenizer.model.save(str(tmp_path))
    (tmp_path / "merges.txt").write_bytes(b"#version: 0.2\r\nt h\r\n")
    assert result(run, *arguments)["tokens"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a" * 25], "25 tokens, and the model's context holds only 24"),
        (["\udcff"], "not valid UTF-8"),
        (["--max-tokens", "0", "a"], "--max-tokens"),
        (["--temperature", "nan", "a"], "temperature"),
        (["--top-p", "0", "a"], "top-p"),
        (["--seed", "-1", "a"], "seed"),
        (["--model", "./absent", "a"], "no folder './absent'"),
        (["--model", __file__, "a"], "is a file"),
    ],
)
def test_a_bad_argument_is_one_line(run, arguments, message):
    assert message in failure(run, *arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "architecture 'bert'"),
        ({"n_layer": 3}, "no tensor h.2."),
        ({"n_embd": 48}, "(258, 24), and config.json implies (258, 48)"),
        ({"n_head": "3"}, "n_head = '3'"),
        ({"activation_function": "other"}, "activation 'other'"),
    ],
)
def test_a_bad_config_is_one_line(run, tmp_path, changes, message):
    configure(tmp_path, **changes)
    assert message in failure(run, "a")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(run, tmp_path, name):
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-50])
    assert str(path) in failure(run, "a")
    path.unlink()
    assert f"has no {name}" in failure(run, "a")


@pytest.fixture
def hub(tmp_path):
    """A local stand-in for the Hub, which serves `tmp_path` as the model `some/model`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            path = tmp_path / self.path.rpartition("/")[2]
            is_known = self.path.startswith("/some/model/resolve/")
            data = path.read_bytes() if is_known and path.is_file() else b""
            self.send_response(200 if data else 404)
            if not data and server.names_errors:
                self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{sha1(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    def run(name, **settings):
        program = (
            "import sys; from tinycore.cli import main; status = main(); "
            "print('huggingface_hub.file_download' in sys.modules); sys.exit(status)"
        )
        environment = {
            **{x: os.environ[x] for x in ("PATH", "TINYCORE_CACHE") if x in os.environ},
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **settings,
        }
        arguments = ["generate", "--json", "--max-tokens", "2", "--model", name, "abc"]
        return subprocess.run(
            [sys.executable, "-c", program, *arguments],
            env=environment,
            capture_output=True,
            text=True,
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.run, server.names_errors = [], run, True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("names_errors", [True, False], ids=["hub", "mirror"])
def test_a_model_is_downloaded_once_and_then_starts_offline(
    hub, make_model, tokenizer, tmp_path, names_errors
):
    hub.names_errors = names_errors
    (tmp_path / "model.safetensors").unlink()
    expected = greedy(make_model(shard_size="40KB"), tokenizer.encode("abc").ids, 2)
    for is_first in (True, False):
        hub.requests.clear()
        done = hub.run("some/model")
        assert done.returncode == 0, done.stderr
        out, imported_http = done.stdout.splitlines()
        assert json.loads(out)["tokens"] == expected
        assert bool(hub.requests) == (imported_http == "True") == is_first
        assert ("100%" in done.stderr) == is_first
    shutil.rmtree(tmp_path / "home")
    configure(tmp_path, model_type="bert")
    assert "architecture 'bert'" in hub.run("some/model").stderr
    assert not any("safetensors" in path for path in hub.requests)


def test_an_unknown_model_is_one_line(hub):
    done = hub.run("no/model")
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "tinycore: no/model is neither a folder nor a public model on the Hugging Face Hub"
    ]


def test_a_gguf_file_is_downloaded_by_name(hub, reference, tokenizer, tmp_path):
    save_gguf(tmp_path / "small.gguf", reference, tokenizer)
    done = hub.run("some/model:small.gguf")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[0])["tokens"]
    assert found == greedy(reference, tokenizer.encode("abc").ids, 2)


def test_a_cached_model_runs_when_the_hub_cannot_say_what_else_it_has(hub, tmp_path):
    assert hub.run("some/model").returncode == 0
    shutil.rmtree(tmp_path / "home/hub/models--some--model/.no_exist")
    done = hub.run("some/model", HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    assert "could not ask the Hub for chat_template.jinja" in done.stderr
