"""One process saves to its node's disk, and copies out now and then. Usage: scratch.py ARCHIVE STEPS"""

import sys
import tempfile

import pagestore
from pagestore.engines import CheckpointPolicy

name, last = "job-17", int(sys.argv[2])

# A new folder for each launch, since one that an earlier launch left on this node may be out of date.
with pagestore.open(sys.argv[1]) as archive, tempfile.TemporaryDirectory() as folder, pagestore.open(folder) as local:
    if archive.run(name).step is not None:  # At the first launch there is nothing to fetch.
        archive.copy_to(local, [name])
    run = local.run(name)
    total, step = run.resume(lambda: 0)
    with CheckpointPolicy(every_steps=100, every_seconds=600) as copying:
        while step < last and not copying.stopping:
            step += 1
            total += step
            run.save(total, step)
            if copying.due(step) or step == last:
                local.copy_to(archive, [name])
                copying.saved(step)
