"""What came of a replay, from the engine's report and the way that its process ended."""

from __future__ import annotations

import json
import signal
from dataclasses import asdict, dataclass, field
from typing import Any

from qnn_ep.backend.status import status_name, summarize_log
from qnn_ep.errors import InputError


@dataclass(frozen=True, slots=True)
class Finding:
    """`kind` is "status", "output", "crash" or "timeout", or "failure" for a recorded one."""

    kind: str
    call: int
    function: str
    message: str
    status: int | None = None
    signal: str | None = None
    output: int | None = None
    wrong_elements: int | None = None
    largest_error: float | None = None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(slots=True)
class Outcome:
    ok: bool = False
    verdict: str = "the replay did not finish"
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calls: int = 0
    runs: int = 0
    compared: int = 0
    bit_for_bit: bool = False
    backend_id: int = 0  # Of the first library that was given.

    @property
    def differences(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind != "failure"]

    @property
    def summary(self) -> str:
        return self.differences[0].message if self.differences else self.verdict

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "summary": self.summary,
            "calls": self.calls,
            "runs": self.runs,
            "outputs_compared": self.compared,
            "bit_for_bit": self.bit_for_bit,
            "differences": [finding.as_dict() for finding in self.differences],
            "recorded_failures": [f.as_dict() for f in self.findings if f.kind == "failure"],
            "notes": self.notes,
        }


def describe_exit(exit_status: int) -> str:
    try:
        return signal.Signals(-exit_status).name
    except ValueError:
        return f"exit status {exit_status}"


def _finding(event: dict[str, Any], entered: dict[str, Any], log: list[str]) -> Finding:
    where = entered["call"], entered["function"]
    if "status" not in event:
        return Finding(
            "output",
            *where,
            event["message"],
            output=event["output"],
            wrong_elements=event["wrong"],
            largest_error=float(event["largest"]),
        )
    status = event["status"]
    reason = f" [{status_name(status)}{': ' if log else ''}{summarize_log(log)}]" if status else ""
    kind = "failure" if event["event"] == "failure" else "status"
    return Finding(kind, *where, event["message"] + reason, status)


def read_outcome(report: bytes, exit_status: int | None, printed: str) -> Outcome:
    """`exit_status` is None after a timeout. `printed` is the end of the process's own output."""
    outcome, concluded = Outcome(), False
    entered: dict[str, Any] = {"call": 0, "function": "", "message": "loading the backend"}
    log: list[str] = []
    for line in report.split(b"\n")[:-1]:
        try:
            event = json.loads(line.decode("utf-8", "replace"))
        except ValueError:  # Torn by a crash.
            continue
        match event["event"]:
            case "error":
                raise InputError(
                    event["message"] + (f" ({printed})" if "recorder:" in printed else "")
                )
            case "backend":
                outcome.backend_id = int(event["message"])
            case "enter":
                entered, log = event, []
                outcome.calls += 1
            case "log":
                log.append(event["message"])
            case "note":
                outcome.notes.append(event["message"])
            case "difference" | "failure":
                outcome.findings.append(_finding(event, entered, log))
            case "passed" | "failed":
                concluded, outcome.ok = True, event["event"] == "passed"
                outcome.verdict, outcome.runs = event["message"], event["runs"]
                outcome.compared = event["compared"]
                outcome.bit_for_bit = outcome.ok and 0 < event["exact"] == event["compared"]
    where = entered["call"], entered["function"]
    if concluded:
        if exit_status not in (0, 1):
            ending = "a timeout" if exit_status is None else describe_exit(exit_status)
            outcome.notes.append(f"the clean-up after the last call ended with {ending}")
    elif exit_status is None:
        outcome.findings.append(Finding("timeout", *where, f"{entered['message']} timed out"))
    else:
        ending = describe_exit(exit_status)
        message = f"{entered['message']} crashed with {ending}"
        if exit_status >= 0 and printed:
            message += f": {printed}"
        outcome.findings.append(Finding("crash", *where, message, signal=ending))
    return outcome
