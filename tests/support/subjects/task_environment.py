"""What the tests of task environment share between layers."""

# It handles only USR2, as many trainers do, and says where it ran.
TRAINER = """
    import os, signal, socket, subprocess, sys, time
    os.environ["OUTLAST_NODE"] = socket.gethostname()
    if os.environ["OUTLAST_ATTEMPT"] != "1":
        sys.exit(print("training complete"))
    warned = []
    signal.signal(signal.SIGUSR2, lambda *_: warned.append(1))
    subprocess.run(["mark", "training"])
    while not warned:
        time.sleep(0.05)
    with open(f"{os.environ['MARKS']}/.{os.getpid()}", "w") as mark:
        print("saved", socket.gethostname(), 1, os.environ["OUTLAST_TASK"], sep="|", file=mark)
    os.rename(mark.name, f"{os.environ['MARKS']}/{time.time_ns()}")
"""
CHECKPOINT = {"grace": "20s", "done": "training complete"}
IGNORES = "python -c 'import signal; print(signal.getsignal(15) == signal.SIG_IGN)'"
