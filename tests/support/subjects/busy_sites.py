"""What the tests of busy sites share between layers."""

from outlast.protocol.resources import Resources

MINUTE, HOUR, DAY = 60, 3600, 86400
HALF = Resources(cpus=2, mem=100, gpus=1)


def submissions(fake):
    return len(fake.scheduler.calls_of("submit"))
