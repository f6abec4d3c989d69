"""`outlast doctor` on this machine."""


def test_doctor_warns_that_logging_out_kills_the_coordinator(project):
    project.tool("loginctl", "#!/bin/sh\necho KillUserProcesses=yes\n")
    checks = {check["name"]: check for check in project.json("doctor", code=0)["checks"]}
    assert checks["logging out"]["result"] == "warning" and "KillUserProcesses" in checks["logging out"]["detail"]
    project.tool("loginctl", "#!/bin/sh\necho KillUserProcesses=no\n")
    assert "KillUserProcesses" not in project.outlast("doctor").stdout
