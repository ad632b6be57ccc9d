"""A real single-node Slurm cluster on the loopback interface, private to a test run."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch", "squeue", "scancel", "scontrol", "sinfo")

# There is no accounting, so sacct is off. The node declares four cores, regardless of the hardware.
CONFIGURATION = """\
ClusterName=voxmood
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MaxArraySize={max_array_size}
KillWait=2
ReturnToService=2
NodeName={host} NodeAddr={address} CPUs=4 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def is_slurm_available() -> bool:
    is_installed = all(shutil.which(program, path=_get_search_path()) for program in PROGRAMS)
    return is_installed and os.geteuid() == 0 and _get_host_address().startswith("127.")


@contextmanager
def start_private_slurm(max_array_size: int = 1001) -> Iterator[dict[str, str]]:
    """Start the daemons, and yield the environment variables that make Slurm's commands use them."""
    if not is_slurm_available():
        raise RuntimeError("needs root, Slurm's daemons, munge, and a host name that resolves to loopback")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        variables = {"SLURM_CONF": str(directory / "slurm.conf")}
        environment = {"PATH": _get_search_path(), **variables}
        log = stack.enter_context((directory / "daemons.log").open("w"))

        def run_command(*command: str) -> str:
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        def start_daemon(*command: str) -> None:
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=directory)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        def wait_until(condition: Callable[[], bool]) -> None:
            deadline = time.monotonic() + 60
            while not condition():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Slurm did not respond within 60 s:\n{(directory / 'daemons.log').read_text()}")
                time.sleep(0.1)

        directory.chmod(0o755)
        (directory / "state").mkdir()
        (directory / "spool").mkdir()
        host = socket.gethostname().split(".")[0]
        (directory / "slurm.conf").write_text(
            CONFIGURATION.format(
                host=host,
                address=_get_host_address(),
                ports=_find_free_ports(),
                directory=directory,
                max_array_size=max_array_size,
            )
        )
        run_command("mungekey", "--create", f"--keyfile={directory}/munge.key")
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: run_command("sinfo", "--noheader", "--format=%t") == "idle")
        try:
            yield variables
        finally:
            run_command("scancel", "--partition=main")  # jobs would outlive the daemons
            wait_until(lambda: not run_command("squeue", "--noheader"))


def _get_search_path() -> str:
    return os.pathsep.join([os.environ["PATH"], "/usr/sbin"])


def _get_host_address() -> str:
    """Return the address of the host name, on which the daemons listen, or an empty string."""
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return ""


def _find_free_ports() -> tuple[int, int]:
    with (
        socket.create_server((_get_host_address(), 0)) as controller,
        socket.create_server((_get_host_address(), 0)) as node,
    ):
        return controller.getsockname()[1], node.getsockname()[1]
