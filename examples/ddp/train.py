"""A digit classifier, trained with DDP on CPUs. Each epoch depends only on the saved state, so resuming is exact."""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import outlast

EPOCHS = int(os.environ.get("EPOCHS", 60))
PAUSE = float(os.environ.get("PAUSE", 0.25))  # stands in for a larger model, and leaves time to pull a plug
CHECKPOINT = Path(os.environ["OUTLAST_TASK_DIR"]) / "checkpoint.pt"

warnings = []
signal.signal(signal.SIGUSR2, lambda *_: warnings.append(True))

rank, world = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
dist.init_process_group("gloo", rank=rank, world_size=world)

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

# One rank reads and tells the others, who might see an older file on a network filesystem.
saved = [torch.load(CHECKPOINT) if rank == 0 and CHECKPOINT.exists() else None]
dist.broadcast_object_list(saved)
first_epoch = 0
if state := saved[0]:
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first_epoch = state["epochs"]
    print(f"resumed from epoch {first_epoch}", flush=True)

parallel = torch.nn.parallel.DistributedDataParallel(model)
for epoch in range(first_epoch, EPOCHS):
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch))
    for batch in order.split(128)[:-1]:
        own = batch[rank::world]
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(parallel(images[own]), labels[own])
        loss.backward()
        optimizer.step()
    if rank == 0:
        draft = CHECKPOINT.with_suffix(f".{os.environ['OUTLAST_ATTEMPT']}")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epochs": epoch + 1}, draft)
        draft.replace(CHECKPOINT)
        print(f"epoch {epoch} loss {loss.item():.4f}", flush=True)
    time.sleep(PAUSE)
    dist.all_reduce(is_warned := torch.tensor(len(warnings)))
    if is_warned:
        break
else:
    if rank == 0:
        weights = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in model.parameters())).hexdigest()
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
        outlast.record(training_accuracy=accuracy, weights_sha256=weights)
        print(f"finished with weights {weights[:16]}", flush=True)
dist.destroy_process_group()
