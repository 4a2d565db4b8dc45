"""Kill processes at seeded random times, and count the records that `recover` loses."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Row
from diagnostics import sarif

KILL_COUNT = 200
SIGNALS = ("SIGKILL", "SIGTERM", "SIGSEGV")

# The script acknowledges each record on stdout after the call that recorded it has returned.
TARGET_SCRIPT = """
import itertools, os, resource
from diagnostics import DiagnosticContext, Rule
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rule = Rule("B001", "diagnostic", "diagnostic {index}")
with DiagnosticContext("target", "1.0", output="log.sarif") as context:
    for index in itertools.count():
        with context.record_pass("outer"), context.record_pass("inner") as pass_:
            diagnostic = context.report(rule, index=index)
            os.write(1, b"diagnostic %d\\n" % index)
            diagnostic.info("message %d", index)
            os.write(1, b"message %d\\n" % index)
            pass_.info("pass %d", index)
            os.write(1, b"pass %d\\n" % index)
"""


class Outcome(NamedTuple):
    acknowledged: int
    lost: int
    is_valid: bool


def kill_and_recover(directory: Path, generator: random.Random) -> Outcome:
    """Run `TARGET_SCRIPT` in `directory`, kill it, recover its log and count the lost records.

    `generator` selects the signal and its timing.
    """
    acknowledgement_file, log = directory / "acknowledgements", directory / "recovered.sarif"
    with acknowledgement_file.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-c", TARGET_SCRIPT], cwd=directory, stdout=file
        )
    while acknowledgement_file.stat().st_size < 100 and process.poll() is None:
        time.sleep(0.002)
    time.sleep(generator.uniform(0, 0.03))
    process.send_signal(signal.Signals[generator.choice(SIGNALS)])
    process.wait()

    command = [sys.executable, "-m", "diagnostics", "recover", str(directory), "-o", str(log)]
    subprocess.run(command, check=True, capture_output=True)
    [run] = json.loads(log.read_bytes())["runs"]
    texts = (text for result in run["results"] for text in result["message"].values())
    recovered = {line for text in texts for line in text.splitlines()}
    acknowledged = set(acknowledgement_file.read_text().split("\n")[:-1])
    is_valid = not sarif.validate(log) and not run["invocations"][0]["executionSuccessful"]
    return Outcome(len(acknowledged), len(acknowledged - recovered), is_valid)


def measure() -> Iterator[Row]:
    outcomes = []
    for seed in range(KILL_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            outcomes.append(kill_and_recover(Path(directory), random.Random(seed)))
    acknowledged, lost, valid = map(sum, zip(*outcomes, strict=True))
    note = f"of {acknowledged:,} acknowledged"
    yield Row(f"Records lost in {KILL_COUNT} kills", "records", [lost], max_target=0, note=note)
    yield Row("Recovered logs that are valid", "logs", [valid], min_target=KILL_COUNT)
