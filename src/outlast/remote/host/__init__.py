"""The login node's side. It lives as long as one connection, and a run does not depend on it."""
