"""The Hydra launcher. Only `hydra_plugins.outlast_launcher` imports this, so Hydra is no dependency."""
