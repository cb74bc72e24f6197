"""usage: training.py plain|sharded STEPS. It resumes from model.safetensors, if that is there."""

import sys
from pathlib import Path

from shared import Classifier, batch, report

import tinycore_mpi as mpi
from tinycore import GlobalCounters, Tensor, TinyJit, nn
from tinycore_mpi import gradients

Tensor.manual_seed(mpi.rank)
model, file = Classifier(), Path("model.safetensors")
params = nn.state.get_parameters(model)
if sys.argv[1] == "sharded":
    optimizer = mpi.ShardedOptimizer(nn.optim.AdamW, params, lr=0.05)
else:
    optimizer = nn.optim.AdamW(params, lr=0.05)
schedule = nn.optim.ExponentialLR(optimizer, 0.9)
parallel = mpi.DataParallel(optimizer, bucket_bytes=100)
state = {"model": model, "optimizer": optimizer, "schedule": schedule}
if file.exists():
    nn.state.load_state_dict(state, nn.state.safe_load(file))
found = {"start": [x.numpy() for x in params], "losses": [], "traces": 0, "sent at": []}
begin = gradients.in_background
gradients.in_background = lambda x: found["sent at"].append(GlobalCounters.kernel_count) or begin(x)


@TinyJit
def step(ids, labels):
    found["traces"] += 1
    ids, labels = parallel.split(ids, labels)
    optimizer.zero_grad()
    loss = parallel.backward(model(ids).sparse_categorical_crossentropy(labels))
    nn.optim.clip_grad_norm_(params, 0.5)
    optimizer.step()
    schedule.step()
    return loss


for i in range(int(schedule.count), int(sys.argv[2])):
    found["sent at"].clear()
    found["losses"].append(step(*map(Tensor, batch(i))).item())
mpi.save(state, file)
found["end"] = [x.numpy() for x in params]
found["moments"] = sum(x.numel() for x in nn.state.get_parameters(optimizer.m))
report(mpi.rank, found)
