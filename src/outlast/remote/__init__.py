"""Runs that live on a login node, and are driven from a laptop. `host` is the part that runs there.

A laptop is a thin client. The coordinator stays on the cluster, where it outlives the laptop and reaches Slurm
without a round trip. A command is one ssh session that carries messages. Over it the laptop sends outlast and the
project's changes, and then the login node runs the very command that was typed, with its streams passed through. So
the two cannot behave differently. The session has no terminal of ssh's own, which would mix standard output with
errors and banners. A command that lasts sends bookmarks, and after a lost connection it starts again from the last:
`run` then follows its own session, and does not plan again. outlast is unpacked under the site's `dir`, since nodes
must import it when they take over.
"""
