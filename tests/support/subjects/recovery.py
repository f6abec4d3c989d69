"""What the tests of recovery share between layers."""

import json

HOG = "python -c 'import time; b = bytearray({} << 20); time.sleep({})'"
TRAINER = """
    import os, signal, subprocess, sys, time
    state = os.environ["OUTLAST_TASK_DIR"] + "/saves"
    saves = int(open(state).read()) if os.path.exists(state) else 0
    def save(*_):
        open(state, "w").write(str(saves + 1))
        print("saved", flush=True)
        sys.exit(0)
    signal.signal(signal.SIGUSR2, save)
    subprocess.run(["mark", "start"])
    while saves < int(sys.argv[1]):
        time.sleep(0.1)
    print("training complete")
"""


def checkpointing(project, saves, **keys):
    project.write("train.py", TRAINER)
    stage = {
        "run": f"trap 'mark exit' EXIT; python train.py {saves} | tee -a out; mark after",
        "checkpoint": {"grace": "3s"},
    }
    project.recipe(json.dumps({"stages": {"t": stage | keys}}))
