"""What the tests of folder faults share between layers."""

TALKER = 'echo before; await go; echo during; echo "$i" > result$i'
