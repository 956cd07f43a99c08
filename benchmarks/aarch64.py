"""Scans recordings natively and under aarch64 emulation, and exits with 1 if the events differ.

The emulated side runs the interpreter and the wheels of an aarch64 bundle. It does not measure speed.
Requires Debian's qemu-user and libstdc++6-arm64-cross.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.machine import CLI_PATH, PROJECT_ROOT

CROSS_LIBRARY_DIRECTORY = Path("/usr/aarch64-linux-gnu/lib")
# onnxruntime reads the CPU features from /proc/cpuinfo, which would otherwise describe the host.
CPUINFO = """processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""
TOLERANCES = {"confidence": 0.002, "level_dbfs": 0.11}  # one unit of the last printed digit


def prepare_sysroot(root):
    for name in ("bundle", "python", "site"):
        shutil.rmtree(root / name, ignore_errors=True)
    shutil.copytree(CROSS_LIBRARY_DIRECTORY, root / "lib", dirs_exist_ok=True)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(CPUINFO)
    subprocess.run([PROJECT_ROOT / "deploy/bundle.sh", root / "bundle", "aarch64"], check=True, stdout=sys.stderr)
    shutil.unpack_archive(root / "bundle/python.tar.gz", root)
    for wheel in (root / "bundle/wheels").iterdir():
        shutil.unpack_archive(wheel, root / "site", "zip")


def scan_events(command, path, environment=None):
    output = subprocess.check_output([*command, "scan", "--json", path], env=environment)
    return [json.loads(line) for line in output.splitlines()]


def is_same_event(expected, actual):
    return expected.keys() == actual.keys() and all(
        abs(value - actual[key]) <= TOLERANCES[key] if key in TOLERANCES else value == actual[key]
        for key, value in expected.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a directory for the aarch64 root file system")
    parser.add_argument("recordings", nargs="+", type=Path)
    options = parser.parse_args()
    root, mismatch_count = options.root.absolute(), 0
    prepare_sysroot(root)
    qemu = ["/usr/bin/qemu-aarch64", "-cpu", "cortex-a72", "-L", root]
    emulated = [*qemu, root / "python/bin/python3", "-P", "-m", "detector"]
    for path in options.recordings:
        native = scan_events([CLI_PATH], path)
        arm = scan_events(emulated, path, {"PYTHONPATH": str(root / "site")})
        is_equal = len(native) == len(arm) and all(map(is_same_event, native, arm, strict=True))
        mismatch_count += not is_equal
        shout_count = sum(event["type"] == "shout" for event in native)
        outcome = "identical" if is_equal else f"DIFFERENT {arm}"
        print(f"{path}: {shout_count} shouts, {len(native) - shout_count} phases: {outcome}")
    return bool(mismatch_count)


if __name__ == "__main__":
    sys.exit(main())
