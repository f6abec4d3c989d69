"""Stand-ins for nvidia-smi and dcgmi, with their formats, messages and exit codes. Their state is in files."""

NVIDIA_SMI = r"""#!/usr/bin/env python
import os, sys, time
home, node = os.path.dirname(os.path.dirname(__file__)), os.environ.get("OUTLAST_NODE", "")
states = {name.split(".")[1] for name in os.listdir(home) if name.startswith("gpu.") and name.split(".")[2] in (node, "all")}
fields = sys.argv[1].partition("=")[2].split(",")
if "hung" in states:
    time.sleep(600)
if "lost" in states:
    print("Unable to determine the device handle for GPU0000:05:00.0: Unknown Error")
    sys.exit(15)
if "gpu_recovery_action" in fields:  # an older driver
    print('Field "gpu_recovery_action" is not a valid field to query.')
    sys.exit(2)
units = {"utilization.gpu": " [%]", "memory.used": " [MiB]"}
if "noheader" not in sys.argv[2]:
    print(", ".join(field + units.get(field, "") for field in fields))
for gpu in (0, 1):
    values = {"index": gpu, "uuid": f"GPU-{gpu}abc", "utilization.gpu": f"{80 - 60 * gpu} %", "memory.used": "1234 MiB"}
    values |= {"ecc.errors.uncorrected.volatile.total": int("ecc" in states and gpu == 0), "remapped_rows.failure": "No"}
    print(", ".join(str(values.get(field, "[N/A]")) for field in fields))
"""

DCGMI = r"""#!/bin/bash
home=$(dirname "$(dirname "$0")"); node=$(hostname)
has() { ls "$home" | grep -qx "$1"; }
if has no-engine; then echo "Error: unable to establish a connection to the specified host: localhost"; exit 235; fi
case "$*" in
  "test --inject --gpuid "*) echo "$*" > "$home/injected.$node.$6"; echo "Successfully injected field info." ;;
  "health -s a") echo "Health monitor systems set successfully." ;;
  "health -c")
    state=Healthy
    if has "injected.$node.150"; then state=Warning; said="Detected clock throttling due to thermal violation in GPU 0."; fi
    if has "injected.$node.230"; then state=Failure; said="Detected XID 48 for GPU 0"; fi
    echo "+---------------------------+----------------------------------------------------------+"
    echo "| Overall Health            | $state                                                  |"
    [ -z "$said" ] || echo "|       -> Errors           | $said |"
    echo "+---------------------------+----------------------------------------------------------+" ;;
  *) exit 1 ;;
esac
"""


def install(project):
    project.tool("nvidia-smi", NVIDIA_SMI)
    project.tool("dcgmi", DCGMI)
