"""Two hosts on one machine: network namespaces of our own, joined by a cable that touches nothing else."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from support.pod import script

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # set aside for examples, and reachable only inside the namespaces
_CABLE = "cable"


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Hosts:
    def __init__(self, folder):
        self.names = [f"ipu-test-{uuid.uuid4().hex[:12]}" for _ in ADDRESSES]
        self._named = script(folder / "named", 'hostname "$1" && shift && exec "$@"')
        # As a login does, `ssh` passes on no variable and starts in another folder.
        self.ssh = script(
            folder / "ssh",
            "while [[ $1 == -* ]]; do shift; done\n"
            f'[ "$1" = {ADDRESSES[1]} ] || exit 255\nshift\ncd /\n'
            f'exec {" ".join(self.on(1))} env -i PATH={os.defpath} HOME={folder} sh -c "$*"',
        )

    def on(self, index):
        """The words that run a program on a host. It has a name of its own, or Open MPI would share memory."""
        name = self.names[index]
        return [shutil.which("ip"), "netns", "exec", name, "unshare", "--uts", str(self._named), name]

    def processes(self, index):
        return [int(word) for word in _ip("netns", "pids", self.names[index]).split()]

    def ranks(self, index):
        """The process id of each rank on a host."""
        found = {}
        for process in self.processes(index):
            with suppress(OSError):
                for variable in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
                    if variable.startswith(b"OMPI_COMM_WORLD_RANK="):
                        found[int(variable.partition(b"=")[2])] = process
        return found

    def bytes_sent(self, index):
        return int(_ip("netns", "exec", self.names[index], "cat", f"/sys/class/net/{_CABLE}/statistics/tx_bytes"))

    def _remove(self, index):
        for process in self.processes(index):  # only what a test started can be in there
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        _ip("netns", "delete", self.names[index])


@contextmanager
def two_hosts(folder):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2, to make network namespaces")
    hosts = Hosts(folder)
    with ExitStack() as stack:
        try:
            for index, name in enumerate(hosts.names):
                _ip("netns", "add", name)
                stack.callback(hosts._remove, index)
            first, second = hosts.names
            _ip("-n", first, "link", "add", _CABLE, "type", "veth", "peer", "name", _CABLE, "netns", second)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.strip()}")
        for name, address in zip(hosts.names, ADDRESSES):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", _CABLE)
            for link in ("lo", _CABLE):
                _ip("-n", name, "link", "set", link, "up")
        yield hosts
