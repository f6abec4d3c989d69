"""What the tests of drill share between layers."""

import json

COUNTER = """
    step=$(cat "$OUTLAST_TASK_DIR/step" 2>/dev/null || echo 0)
    [ "$step" = 0 ] || echo "resumed from $step"
    while ((++step <= ${STEPS:-9999})); do echo "$step" > "$OUTLAST_TASK_DIR/step"; echo "step $step"; sleep 0.2; done
"""
SURVIVAL = ["--ready", "step", "--expect", "resumed from", "--timeout", "90s"]


def counting(project, script=COUNTER, **keys):
    local = {"backend": "local", "lost_after": "8s"}
    project.recipe(json.dumps({"stages": {"t": {"run": script, **keys}}, "sites": {"local": local}}))
