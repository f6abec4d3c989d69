"""Optuna's samplers and pruners, fed from the journal. Only `study` imports Optuna."""
