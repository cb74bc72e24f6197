"""The packages install into an empty environment outside the checkout, and generate text there."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "tinycore": ".",
    "tinygrad_cpu": "tinygrad_cpu",
    "tinycore_models": "plugins/tinycore_models",
}
MODEL, PROMPT = "openai-community/gpt2", "The capital of France is"


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    sources = [ROOT / source for source in PACKAGES.values()]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, *sources)
    return {name: next(folder.glob(f"{name}-*.whl")) for name in PACKAGES}


def check_install(folder, requirements):
    run(sys.executable, "-m", "venv", folder / "venv")
    scripts = folder / "venv" / "bin"
    environment = {
        **{key: x for key, x in os.environ.items() if key not in ("PYTHONPATH", "DEV", "SPEC")},
        "PATH": str(scripts),  # which has no C compiler
        "TINYCORE_CACHE": str(folder / "kernels"),
    }
    if git := shutil.which("git"):
        (scripts / "git").symlink_to(git)
    there = {"cwd": folder, "env": environment}
    run(scripts / "pip", "install", "--no-compile", *requirements, **there)
    assert "The default device is CPU" in run(scripts / "tinycore", "devices", **there)
    arguments = ["generate", "--json", "--model", MODEL, "--max-tokens", "8", PROMPT]
    found = json.loads(run(scripts / "tinycore", *arguments, **there))
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL).encode(PROMPT)
    reference = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    assert prompt + found["tokens"] == expected[0].tolist()


@pytest.mark.parametrize("name", PACKAGES)
def test_a_wheel_is_pure_python_and_holds_its_own_package_alone(wheels, name):
    with zipfile.ZipFile(wheels[name]) as wheel:
        files = {path for path in wheel.namelist() if ".dist-info/" not in path}
    assert wheels[name].name.endswith("-py3-none-any.whl")
    assert {path.partition("/")[0] for path in files} == {name}
    assert f"{name}/__init__.py" in files


def test_wheels_install_and_generate_with_no_c_compiler(wheels, tmp_path):
    check_install(tmp_path, wheels.values())


@pytest.mark.slow
def test_git_urls_install_and_generate_with_no_c_compiler(tmp_path):
    if shutil.which("git") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    url = f"git+{ROOT.as_uri()}"
    check_install(tmp_path, [url + f"#subdirectory={x}" * (x != ".") for x in PACKAGES.values()])
