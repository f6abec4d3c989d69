# Trains a small network on two nodes with PyTorch DDP. Lose either node, and it resumes to the same weights.
stages:
  train:
    resources: {nodes: 2, time: 30m}
    checkpoint: {signal: USR2, grace: 20s, done: ^finished}
    stall: 45s
    retries: 1
    run: python train.py
