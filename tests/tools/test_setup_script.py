"""utils/setup.sh, with fake uv and Python executables that install nothing."""

import subprocess

import pytest

from helpers.launching import ROOT
from helpers.lists import write_files

FAKE_UV = """#!/bin/sh
echo "$*" >>uv_calls
if [ "$1" = venv ]; then
  mkdir -p .venv/bin && printf '#!/bin/sh\\necho 3.14\\n' >.venv/bin/python && chmod +x .venv/bin/python
  echo 'uv = 0' >.venv/pyvenv.cfg
elif [ -e fail_install ]; then
  echo 'no network' >&2 && exit 1
fi
"""
# A Python 3.15 whose `-m venv` creates an environment in which pip installs the fake uv.
FAKE_PYTHON = """#!/bin/sh
case $* in
  "-m venv --clear .venv/uv") mkdir -p .venv/uv/bin && cp "$0" .venv/uv/bin/python ;;
  "-m pip install uv") cp fake_uv .venv/uv/bin/uv ;;
  *) echo 3.15 ;;
esac
"""
CREATE_CALL = "venv --allow-existing --python 3.14 .venv"
INSTALL_CALL = "pip install --python .venv/bin/python --compile-bytecode --constraints constraints.txt --editable "


@pytest.fixture
def recipe(tmp_path):
    executables = {"bin/python3": FAKE_PYTHON, "fake_uv": FAKE_UV}
    requirements = {".python-version": "3.14\n", "pyproject.toml": "", "constraints.txt": "numpy==1\n"}
    write_files(tmp_path, executables | requirements | {"utils/setup.sh": (ROOT / "utils/setup.sh").read_text()})
    for name in executables:
        (tmp_path / name).chmod(0o755)
    return tmp_path


def run_setup(recipe, *arguments, **variables):
    """Return the completed process and the argument strings of its uv calls."""
    (recipe / "uv_calls").write_text("")
    environment = {"PATH": f"{recipe}/bin:/usr/bin:/bin"} | variables
    command = ["bash", recipe / "utils/setup.sh", *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    return process, [call for call in (recipe / "uv_calls").read_text().splitlines() if call != "--version"]


@pytest.mark.parametrize("backend", ["", "cpu"])
def test_setup_requests_pinned_python_when_python3_is_newer(recipe, backend):
    process, calls = run_setup(recipe, UV_TORCH_BACKEND=backend)
    assert (process.returncode, calls) == (0, [CREATE_CALL, INSTALL_CALL + "."])
    assert ("CUDA" in process.stderr) == (not backend)
    assert run_setup(recipe)[1] == []


def test_setup_uses_uv_on_path(recipe):
    (recipe / "fake_uv").rename(recipe / "bin/uv")
    assert run_setup(recipe)[1] == [CREATE_CALL, INSTALL_CALL + "."]
    assert not (recipe / ".venv/uv").exists()


@pytest.mark.parametrize("version", ["3.11", "3.14"])
def test_setup_rebuilds_pip_environment_with_its_extras(recipe, version):
    old_files = {"bin/python": f"#!/bin/sh\necho {version}\n", "pyvenv.cfg": "", "lib/torch": "", "installed-praat": ""}
    write_files(recipe / ".venv", old_files)
    (recipe / ".venv/bin/python").chmod(0o755)
    assert run_setup(recipe)[1] == [CREATE_CALL, INSTALL_CALL + ".[praat]"]
    assert not (recipe / ".venv/lib/torch").exists()


def test_setup_updates_environment_when_constraints_change(recipe):
    run_setup(recipe, "--dev")
    (recipe / "constraints.txt").write_text("numpy==2\n")
    assert run_setup(recipe, "--pretrained")[1] == [INSTALL_CALL + ".[dev,pretrained]"]


def test_setup_retries_after_failed_installation(recipe):
    (recipe / "fail_install").touch()
    process, _ = run_setup(recipe)
    assert process.returncode == 2
    assert "no network" in process.stderr and ".venv/setup.log" in process.stderr
    (recipe / "fail_install").unlink()
    assert run_setup(recipe)[1] == [INSTALL_CALL + "."]


@pytest.mark.parametrize("python", ["python3", "missing"])
def test_setup_rejects_wrong_python_before_downloading(recipe, python):
    process, calls = run_setup(recipe, PYTHON=python)
    assert (process.returncode, calls) == (2, [])
    assert f"PYTHON={python} is not a working Python 3.14. Unset PYTHON" in process.stderr
