"""How many instances run where, and the poprun or mpirun command that starts them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from ipu.errors import Error
from ipu.sdk import ipus_to_acquire

# What an instance on another host needs from this shell. Tokens are left out: a command line is public.
_FORWARDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|LIBRARY_PATH|CPATH|PYTHONPATH|OPAL_PREFIX|CXX|IPU_CXXFLAGS|RDMAV_FORK_SAFE|IPU_CACHE|HF_HOME"
    r"|HF_HUB_OFFLINE|XDG_CACHE_HOME|IPUOF_VIPU_API_TIMEOUT|POPLAR_(SDK_ENABLED|ENGINE_OPTIONS|RUNTIME_OPTIONS|LOG_LEVEL)"
    r"|POPART_(LOG_LEVEL|CACHE_DIR)|IPU_SIM_THREADS|IPU_CACHE_LIMIT|IPU_CHECK_OPS|TTY_COMPATIBLE"
)
_ONE_MACHINE = {
    "pml": "ob1",
    "btl": "self,vader",
    "btl_vader_single_copy_mechanism": "none",  # containers forbid the default
    "oob_tcp_if_include": "lo",
}


@dataclass(frozen=True)
class Job:
    """Counts that a pod can satisfy. `ipus` is per replica, and None if the planner is to choose."""

    hosts: Sequence[str]
    instances: int
    replicas: int
    ipus: int | None

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not re.fullmatch(r"\w[\w.-]*", host, re.ASCII):
                raise Error(f"{host!r} is not a host name. Give names or addresses, as in --hosts a,b.")
        if len(set(self.hosts)) < len(self.hosts):
            raise Error(f"A host is named twice in {','.join(self.hosts)}. Use --instances for more processes.")
        if self.hosts and self.instances % len(self.hosts):
            raise Error(
                f"{self.instances} instances cannot be shared evenly by {len(self.hosts)} hosts. "
                f"Make --instances a multiple of {len(self.hosts)}."
            )
        if self.replicas % self.instances:
            raise Error(
                f"{self.replicas} replicas cannot be shared evenly by {self.instances} instances. "
                f"Make --replicas a multiple of {self.instances}."
            )
        ipus_to_acquire(self.ipus or 1, self.replicas // self.instances)  # what a Session would refuse is refused now

    def poprun(self, vipu: Mapping[str, str | None], environ: Mapping[str, str]) -> list[str]:
        """The start of a poprun command. `vipu` holds the values of its --vipu-* options."""
        if self.ipus is None:
            raise Error(
                "poprun must know the IPUs per replica before the model is built, so --ipus auto will not "
                "do. Find the number with `ipu plan`, and give it."
            )
        options = {
            "host": ",".join(self.hosts),
            "num-instances": self.instances,
            "num-replicas": self.replicas,
            "ipus-per-replica": ipus_to_acquire(self.ipus, self.replicas // self.instances),
            **{f"vipu-{name}": value for name, value in vipu.items()},
            "mpi-local-args": " ".join(_exports(environ)),
        }
        return ["poprun", *(f"--{name}={value}" for name, value in options.items() if value)]

    def mpirun(self, environ: Mapping[str, str]) -> list[str]:
        """The start of an Open MPI command. Unless told not to, it pins each instance to a single core."""
        command = ["mpirun", "-n", str(self.instances), "--oversubscribe", "--bind-to", "none"]
        if os.geteuid() == 0:
            command.append("--allow-run-as-root")
        if set(self.hosts) <= {"localhost", "127.0.0.1"}:
            if "IPU_SIM_THREADS" not in environ:
                command += ["-x", f"IPU_SIM_THREADS={max(1, len(os.sched_getaffinity(0)) // self.instances)}"]
            return command + [word for setting in _ONE_MACHINE.items() for word in ("--mca", *setting)]
        slots = self.instances // len(self.hosts)
        return [*command, "--host", ",".join(f"{host}:{slots}" for host in self.hosts), *_exports(environ)]


def _exports(environ: Mapping[str, str]) -> list[str]:
    return [word for name in sorted(filter(_FORWARDED.fullmatch, environ)) for word in ("-x", name)]


def slurm_hosts(nodelist: str) -> list[str]:
    """Expand Slurm's notation: "pod[08-10,12],head" is pod08, pod09, pod10, pod12 and head."""
    return [host for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodelist) for host in _expand(group)]


def _expand(group: str) -> Iterator[str]:
    match = re.fullmatch(r"(.*?)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", group)
    if not match:
        yield group
        return
    for span in match[2].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{match[1]}{number:0{len(first)}}{rest}" for rest in _expand(match[3]))
