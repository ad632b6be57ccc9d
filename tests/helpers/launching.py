"""Run the job launchers, and inspect the processes of their jobs."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOCAL_LAUNCHER = f'"{ROOT}/utils/local.sh"'  # quoted for a shell script
METACHARACTER_NAME = 'it\'s "my" $HOME; 100%j JOB ş&*'

# A job script that writes the number of running jobs, including itself, to count.$1.
COUNT_CONCURRENT_JOBS = "mkdir -p busy; touch busy/$1; sleep 0.3; ls busy | wc -l >count.$1; rm busy/$1\n"


@dataclass
class Launcher:
    script: str
    directory: Path
    environment: dict[str, str] = field(default_factory=dict)

    def start(self, *arguments: str) -> subprocess.Popen:
        """Start the launcher in a new process group, as an interactive shell does."""
        return subprocess.Popen(
            [ROOT / "utils" / self.script, *arguments],
            cwd=self.directory,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def __call__(self, *arguments: str) -> subprocess.CompletedProcess:
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def read_file(self, name: str) -> str:
        return (self.directory / name).read_text()

    def write_file(self, name: str, text: str) -> None:
        (self.directory / name).parent.mkdir(exist_ok=True)
        (self.directory / name).write_text(text)

    def wait_for_pids(self, count: int) -> list[int]:
        """Wait until the file `pids` lists `count` process ids, and return them."""
        wait_until(lambda: (self.directory / "pids").exists() and len(self.read_file("pids").split()) >= count)
        return [int(word) for word in self.read_file("pids").split()]

    def get_max_concurrency(self) -> int:
        return max(int(path.read_text()) for path in self.directory.glob("count.*"))


def write_script(path: Path, body: str) -> Path:
    """Write an executable bash script."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


def write_launcher(directory: Path, body: str) -> list[str]:
    """Write a launcher script into `directory`, and return the options that select it from there."""
    return ["--cmd", f"./{write_script(directory / 'launcher', body).name}"]


def copy_recipe(destination: Path) -> Path:
    """Copy the scripts, configurations and source files that run.sh needs."""
    for name in ("conf", "local", "steps", "utils", "pysrc"):
        shutil.copytree(ROOT / name, destination / name)
    for name in ("run.sh", "path.sh", "cmd.sh"):
        shutil.copy(ROOT / name, destination)
    return destination


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within 60 s"
        time.sleep(0.05)


def is_process_alive(pid: int) -> bool:
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def is_process_group_alive(group_id: int) -> bool:
    listing = subprocess.run(["ps", "-e", "-o", "pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return any(int(pgid) == group_id and state[0] != "Z" for pgid, state in map(str.split, listing.splitlines()))
