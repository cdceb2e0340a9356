"""Static checks of the Docker image, and its launcher. No image is built."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def read_pins(target):
    lines = (ROOT / "docker" / f"requirements-{target}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@pytest.mark.parametrize(("target", "extras"), [("cpu", []), ("cuda", ["cuda12"])])
def test_pins_satisfy_project_requirements(target, extras):
    project = PYPROJECT["project"]
    pinned = read_pins(target)
    requirements = project["dependencies"] + PYPROJECT["build-system"]["requires"]
    requirements += [line for extra in extras for line in project["optional-dependencies"][extra]]
    for requirement in map(Requirement, requirements):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run docker/pin.sh"


def test_targets_pin_same_versions():
    assert read_pins("cpu").items() <= read_pins("cuda").items()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_target_runs_cli_as_non_root_user(target):
    stage = re.search(rf"^FROM common AS {target}\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S)[1]
    instructions = dict(re.findall(r"^([A-Z]+) (.*)", stage, re.M))
    assert (instructions["USER"], instructions["ENTRYPOINT"]) == ("1000:1000", '["gpucluster"]')


def test_build_context_includes_build_inputs():
    included = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    copied = re.findall(r"^COPY (\w\S*)", DOCKERFILE, re.M)
    packaged = PYPROJECT["tool"]["setuptools"]["package-dir"].values()
    for path in "pyproject.toml", PYPROJECT["project"]["readme"], *packaged, *copied:
        assert (ROOT / path).exists() and path.split("/")[0] in included, path


@pytest.mark.skipif(sys.platform == "win32", reason="the launcher is a POSIX script")
def test_launcher_creates_cache_per_user(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    script = (ROOT / "docker" / "launch.sh").read_text()
    script = script.replace("/cache", f"'{tmp_path}'").replace(
        "/opt/venv/bin", str(Path(sys.executable).parent)
    )
    launcher = tmp_path / Path(sys.executable).name
    launcher.write_text(script)
    program = "import os, sys; print(os.environ['NUMBA_CACHE_DIR'], sys.argv[1]); sys.exit(3)"
    result = subprocess.run(["sh", launcher, "-c", program, "a  *"], capture_output=True, text=True)
    home = tmp_path / str(os.getuid())
    assert (result.stdout, result.returncode) == (f"{home / 'numba'} a  *\n", 3), result.stderr
    assert home.stat().st_mode & 0o777 == 0o700
