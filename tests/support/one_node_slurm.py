"""A real Slurm with one node and two fake GPUs, on loopback and in a temporary directory."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from fake_workflow import wait_until

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_MUNGE_FILE_OPTIONS = ("socket", "key-file", "pid-file", "seed-file")

_CONFIGURATION = """
ClusterName=test
SlurmUser={user}
SlurmdUser={user}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=10
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000 Gres=gpu:2
PartitionName=cpu Nodes=node Default=YES
"""


def get_unavailable_reason():
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(program, path=_PATH):
            return f"{program} is not installed; .ci/slurm installs it"
    # The daemons listen on the address of the host's name.
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        return "this host's name is not 127.0.0.1, so Slurm would be reachable from elsewhere"
    return None


def run_command(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()


def cancel_all_jobs():
    run_command("scancel", f"--user={getpass.getuser()}")
    wait_until(lambda: not run_command("squeue", "--noheader"))


@contextmanager
def start_slurm():
    with ExitStack() as stack:
        # Not pytest's `tmp_path`, which can be too long for a Unix socket path.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        _write_configuration(directory)
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(directory / "slurm.conf")))
        munge_options = [
            f"--{name}={directory}/munge.{name.partition('-')[0]}" for name in _MUNGE_FILE_OPTIONS
        ]
        stack.enter_context(_start_daemon(directory, "munged", "--foreground", "--force", *munge_options))
        wait_until((directory / "munge.socket").exists, 30)
        stack.enter_context(_start_daemon(directory, "slurmctld", "-D"))
        stack.enter_context(_start_daemon(directory, "slurmd", "-D", "-N", "node"))
        wait_until(lambda: run_command("sinfo", "--noheader", "--format=%T") == "idle", 60)
        stack.callback(cancel_all_jobs)  # jobs would outlive the daemons
        yield


def _write_configuration(directory):
    (directory / "munge.key").touch(mode=0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (directory / name).mkdir()
    with (
        socket.create_server(("127.0.0.1", 0)) as controller_socket,
        socket.create_server(("127.0.0.1", 0)) as node_socket,
    ):
        ports = [server.getsockname()[1] for server in (controller_socket, node_socket)]
    host = socket.gethostname().partition(".")[0]
    text = _CONFIGURATION.format(user=getpass.getuser(), host=host, ports=ports, directory=directory)
    (directory / "slurm.conf").write_text(text)
    # Slurm sets CUDA_VISIBLE_DEVICES only for GPUs that have a device file.
    for index in range(2):
        (directory / f"gpu{index}").symlink_to(os.devnull)
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-1]\n")


@contextmanager
def _start_daemon(directory, program, *arguments):
    with (directory / f"{program}.log").open("wb") as log_file:
        command = [shutil.which(program, path=_PATH), *arguments]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
