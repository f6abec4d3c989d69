"""Stand-ins for nvidia-smi and dcgmi, with their formats, messages and exit codes. Their state is in files.

A file `gpu.STATE.NODE` in the project puts GPU 0 of that node, or of `all`, in that state. A task is a process
on a GPU once it has written `GPU UTILISATION MB` to the file `using.PID`.
"""

NVIDIA_SMI = r"""#!/usr/bin/env python
import os, sys, time
home, node = os.path.dirname(os.path.dirname(__file__)), os.environ.get("OUTLAST_NODE", "")
states = {name.split(".")[1] for name in os.listdir(home) if name.startswith("gpu.") and name.split(".")[2] in (node, "all")}
if sys.argv[1] == "-L":
    for gpu in (0, 1):
        print(f"GPU {gpu}: NVIDIA A100 (UUID: GPU-{gpu}abc)\n  MIG 3g.20gb     Device  0: (UUID: MIG-{gpu}def)")
    sys.exit()
using = {name[6:]: open(f"{home}/{name}").read().split() for name in os.listdir(home) if name.startswith("using.")}
using = {pid: list(map(int, load)) for pid, load in using.items() if load and os.path.exists(f"/proc/{pid}")}
if sys.argv[1] == "pmon":
    print("# gpu         pid   type     sm    mem    enc    dec    command")
    print("# Idx           #    C/G      %      %      %      %    name")
    for pid, (gpu, load, _) in using.items():
        print(f"    {gpu}      {pid}     C     {load or '-'}      -      -      -    python")
    sys.exit()
if "compute-apps" in sys.argv[1]:
    print("gpu_uuid, pid, used_gpu_memory [MiB]")
    for pid, (gpu, _, memory) in using.items():
        print(f"GPU-{gpu}abc, {pid}, {memory} MiB")
    sys.exit()
fields = sys.argv[1].partition("=")[2].split(",")
asked = [gpu for gpu in (0, 1) if "-i" not in sys.argv or sys.argv[-1] in (str(gpu), f"GPU-{gpu}abc")]
if "exit18" in states:
    print("Failed to initialize NVML: Driver/library version mismatch")
    sys.exit(18)
if "gpu_recovery_action" in fields:  # an older driver
    print('Field "gpu_recovery_action" is not a valid field to query.')
    sys.exit(2)
if 0 in asked and "hung" in states:
    time.sleep(600)
for state, code in {"lost": 15, "exit6": 6, "exit255": 255}.items():
    if 0 in asked and state in states:
        print("Unable to determine the device handle for GPU0000:05:00.0: Unknown Error")
        sys.exit(code)
units = {"utilization.gpu": " [%]", "memory.used": " [MiB]"}
if "noheader" not in sys.argv[2]:
    print(", ".join(field + units.get(field, "") for field in fields))
for gpu in (gpu for gpu in asked if gpu or "unlisted" not in states):
    values = {"index": gpu, "uuid": f"GPU-{gpu}abc", "utilization.gpu": f"{80 - 60 * gpu} %", "memory.used": "1234 MiB"}
    if loads := [load for load in using.values() if load[0] == gpu]:
        values |= {"utilization.gpu": f"{sum(each[1] for each in loads)} %", "memory.used": f"{sum(each[2] for each in loads)} MiB"}
    values |= {"ecc.errors.uncorrected.volatile.total": int("ecc" in states and gpu == 0), "remapped_rows.failure": "No"}
    print(", ".join(str(values.get(field, "[N/A]")) for field in fields))
"""

DCGMI = r"""#!/bin/bash
home=$(dirname "$(dirname "$0")"); node=$(hostname)
has() { ls "$home" | grep -qx "$1"; }
incident() { echo "|    -> $1 | $2 |"; echo "|       -> Errors | $3 |"; }
injected() { cut -d' ' -f4 "$home/injected.$node.$1"; }
if has no-engine; then echo "Error: unable to establish a connection to the specified host: localhost"; exit 235; fi
case "$*" in
  "test --inject --gpuid "*) echo "$*" > "$home/injected.$node.$6"; echo "Successfully injected field info." ;;
  "health -s a") touch "$home/watches.$node"; echo "Health monitor systems set successfully." ;;
  "discovery -l") for gpu in 0 1; do echo "| $gpu      | Name: NVIDIA A100 |"; echo "|        | Device UUID: GPU-${gpu}abc |"; done ;;
  "health -c")
    has "watches.$node" || exit 253
    said=$(
      has "injected.$node.150" && incident $(injected 150) Warning "Detected clock throttling due to thermal violation in GPU $(injected 150)."
      has "injected.$node.230" && incident $(injected 230) Failure "Detected XID 48 for GPU $(injected 230)"
      has gpu.xid.all && incident 0 Failure "Detected XID 79 for GPU 0"
      has gpu.link.all && incident 0 Failure "GPU 0's NvLink link 3 is currently down"
    )
    echo "+---------------------------+----------------------------------------------------------+"
    echo "| Overall Health            | $(grep -om1 Failure <<< "$said" || grep -om1 Warning <<< "$said" || echo Healthy) |"
    [ -z "$said" ] || { echo "| GPU                       |  |"; echo "$said"; }
    echo "+---------------------------+----------------------------------------------------------+" ;;
  *) exit 1 ;;
esac
"""


def install(project):
    project.tool("nvidia-smi", NVIDIA_SMI)
    project.tool("dcgmi", DCGMI)
