"""`ipu doctor`: is this machine ready, and does it compute the right answers?"""

from __future__ import annotations

from typing import Iterator

import click

from ipu.cli.options import device_option
from ipu.cli.output import json_option, print_json, print_table, track
from ipu.errors import Error
from ipu.launch.inspection import OK, PROBLEM, Finding, inspect_machine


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


@click.command("doctor")
@click.option("--self-test", is_flag=True, help="Also run NMS, a pipeline and replicas, and check their results.")
@device_option
@json_option
def command(self_test: bool, device: str, as_json: bool) -> None:
    """Report on Python, the compiler, the SDK and the devices, with a remedy for each problem."""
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
