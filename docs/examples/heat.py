"""Heat spreads over a plate whose rows are divided among MPI ranks. Usage: heat.py STORE STEPS"""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import pagestore
from pagestore.engines import CheckpointPolicy
from pagestore.engines.mpi import Block, Group

ROWS, COLUMNS, RATE = 96, 64, 0.2
location, last = sys.argv[1], int(sys.argv[2])
comm = MPI.COMM_WORLD
low, high = ROWS * comm.rank // comm.size, ROWS * (comm.rank + 1) // comm.size
above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
u = np.zeros((high - low + 2, COLUMNS))  # with a row of ghost cells at each end


def init():
    u[1:-1, 0] = np.arange(low, high)  # The left edge is held hot.
    return {"u": Block(u[1:-1], start=(low, 0), shape=(ROWS, COLUMNS)), "rate": RATE}


def advance(rate):
    comm.Sendrecv(u[1], above, recvbuf=u[-1], source=below)
    comm.Sendrecv(u[-2], below, recvbuf=u[0], source=above)
    u[1:-1, 1:-1] += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])


with pagestore.open(location) as store, CheckpointPolicy(every_steps=1000, every_seconds=600) as policy:
    group = Group(store.run("heat"), comm)
    state, step = group.resume(init)  # It fills u in place, however many ranks saved it.
    while step < last and not policy.stopping:
        advance(state["rate"])
        step += 1
        if policy.due(step) or step == last:
            group.save(state, step)
            policy.saved(step)

if comm.rank == 0 and step == last:
    Path("heat.done").touch()
