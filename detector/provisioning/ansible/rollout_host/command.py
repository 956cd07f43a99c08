"""Runs the step that the first argument names, with the request and the plan from the environment."""

import contextlib
import json
import os
import signal
import sys
from typing import Any

from .request import Request, StepError
from .steps import FAILED, Rollout


def run_step(step: str, request_json: str, plan_json: str) -> tuple[int, str]:
    fields: dict[str, Any] = json.loads(request_json)
    try:
        with contextlib.closing(Rollout(Request(**fields.pop("machine"), **fields))) as rollout:
            if step == "activate":
                return rollout.activate_update(**json.loads(plan_json))
            if step == "roll_back":
                return rollout.roll_back()
            return rollout.prepare_update() if step == "prepare" else rollout.inspect_cache()
    except (OSError, StepError) as error:
        return FAILED, f"The step {step} failed: {error}."


def main() -> int:
    os.umask(0o022)
    # The step runs in a session of its own, so that it completes after the SSH connection has ended.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if child_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1])
    os.setsid()
    exit_status, output = run_step(sys.argv[1], os.environ["ROLLOUT_REQUEST"], os.environ["ROLLOUT_PLAN"])
    print(output)
    return exit_status
