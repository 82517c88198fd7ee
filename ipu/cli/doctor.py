"""`ipu doctor`: is this machine ready, and does it compute the right answers?"""

from __future__ import annotations

from typing import Iterator

import click

from ipu.cli.options import device_option
from ipu.cli.output import json_option, print_json, print_table, track
from ipu.errors import Error
from ipu.launch.inspection import OK, PROBLEM, Finding, inspect_machine

_UNTRIED = (
    "This comparison was written from pva's documented API, and its authors have not run it on an SDK. "
    "Please send the output of `ipu doctor --calibrate --json` to ipu-deploy's maintainers."
)


def _self_test(device: str) -> Iterator[Finding]:
    from ipu.runtime import Device, selftest  # imported late, so that a broken onnx is reported and not raised

    kind = Device(device).kind
    report = "Send the output of `ipu doctor --self-test --json` to ipu-deploy's maintainers."
    for name in track(selftest.cases_for(kind), "Self-test"):
        try:
            fault, remedy = selftest.check(name, kind), report
        except Error as error:
            fault, remedy = "could not run", str(error)
        except Exception as error:  # one of the SDK's; the other cases may still tell something
            fault, remedy = f"{type(error).__name__}: {error}", report
        yield Finding(name, PROBLEM, fault, remedy) if fault else Finding(name, OK, f"right on {kind}")


def _calibrate(as_json: bool) -> None:
    from ipu.runtime import calibration

    compare = calibration.comparer()
    rows = [compare(name) for name in track(calibration.LAYERS, "Compiling")]
    if as_json:
        print_json({"version": 1, "note": _UNTRIED, "layers": [row._asdict() for row in rows]})
    else:
        header = ["layer", "cycles", "Poplar's", "ratio", "fullest tile, KiB", "Poplar's", "ratio"]
        table = [
            [row.layer, *_pair(row.cycles, row.poplar_cycles), *_pair(row.tile_bytes, row.poplar_tile_bytes, 1024)]
            for row in rows
        ]
        print_table(header, table)
        for line in (*(f"{row.layer}: {row.error}" for row in rows if row.error), _UNTRIED):
            click.echo(f"\n{line}")
    if any(row.error for row in rows):
        raise SystemExit(1)


def _pair(ours: int, poplars: int | None, unit: int = 1) -> list[str]:
    return [f"{ours / unit:,.0f}", *([f"{poplars / unit:,.0f}", f"{ours / poplars:.2f}"] if poplars else ["-", "-"])]


@click.command("doctor")
@click.option("--self-test", is_flag=True, help="Also run NMS, a pipeline and replicas, and check their results.")
@click.option("--calibrate", is_flag=True, help="Instead, compare our estimates with Poplar's. Needs the SDK, no IPU.")
@device_option
@json_option
def command(self_test: bool, calibrate: bool, device: str, as_json: bool) -> None:
    """Report on Python, the compiler, the SDK and the devices, with a remedy for each problem.

    The self-test checks NMS's corner cases against a table, NMS of 3,000 boxes against ONNX Runtime, and a pipeline
    over 2 IPUs and 2 replicas (not on the IPU Model) against NumPy. On any other device than the simulator, every
    output is also compared with the simulator's: integers must be equal, and floats within 0.001. A case that fails
    does not stop the others. The exit status is 1 if there is a problem.
    """
    if calibrate:
        if self_test:
            raise click.UsageError("--calibrate and --self-test are separate reports. Give one at a time.")
        return _calibrate(as_json)
    findings = list(inspect_machine(needs_ipus=device in ("auto", "ipu")))
    if self_test:
        try:
            findings += _self_test(device)
        except (Error, ImportError) as error:
            findings.append(Finding("self-test", PROBLEM, "could not start", str(error)))
    healthy = all(finding.status != PROBLEM for finding in findings)
    if as_json:
        print_json({"version": 1, "ok": healthy, "checks": [finding._asdict() for finding in findings]})
    else:
        print_table(["check", "status", "found"], [finding[:3] for finding in findings])
        for finding in findings:
            if finding.remedy:
                click.echo(f"\n{finding.check}: {finding.remedy}")
    if not healthy:
        raise SystemExit(1)
