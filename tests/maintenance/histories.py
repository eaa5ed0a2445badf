"""Stores with a known history, for the tests of verify, repair, salvage and packed files."""

import numpy as np

import pagestore
from tests import servers


def field(step):
    """Each version differs from the one before in one cell, so it is stored as a delta."""
    values = np.random.default_rng(0).random(20_000)
    values[:step] = -1
    return values


def fields(store, name="a", steps=4):
    run = store.run(name)
    for step in range(steps):
        run.save({"u": field(step), "step": step})
    return run


def add(state, event):
    return {"total": state["total"] + event}


def everything(store, steps=20):
    """A run with all that a run can hold, and enough of it that its logs have nodes. Every step adds its number."""
    run = store.run("a")
    state, _ = run.resume(lambda: {"total": 0}, params={"seed": 1})
    for step in range(1, steps + 1):
        with run.commit(step, time=step / 2) as commit:
            commit.append(step)
            state = add(state, step)
            for number in range(3):
                commit.decide(f"{step}-{number}", {"at": step})
            commit.emit({"sent": step})
            if step in (5, steps - 1):
                commit.retain("cold", [step])
            if step < steps - 1:
                commit.save(state, meta={"n": step} if step == 3 else None)
    run.fork("b", step=4).save({"total": -1})
    run.tag("t", step=6)
    return run


def pages_under(store, page_id):
    return {page_id}.union(*(pages_under(store, link) for link in store.pages.links(page_id)))


def largest_page(store, checkpoint):
    return max(pages_under(store, checkpoint.state_hash), key=lambda page_id: len(store.pages.get(page_id)))


def loadable(checkpoint):
    try:
        checkpoint.load()
        return checkpoint.meta is not None and all(archive.load() for archive in checkpoint.archives.values())
    except pagestore.DamageError:
        return False


class Packs:
    """The pack objects of a store on a loopback S3 server."""

    def __init__(self, location, endpoint):
        self._client = servers.s3_client(endpoint)
        self._prefix = location.removeprefix(f"s3://{servers.BUCKET}/") + "/packs/"

    def sizes(self):
        listed = self._client.list_objects_v2(Bucket=servers.BUCKET, Prefix=self._prefix)
        return {item["Key"]: item["Size"] for item in listed.get("Contents", [])}

    def harm(self, key, how):
        if how == "lost":
            self._client.delete_object(Bucket=servers.BUCKET, Key=key)
        else:
            body = bytearray(self._client.get_object(Bucket=servers.BUCKET, Key=key)["Body"].read())
            body[len(body) // 2] ^= 0xFF
            self._client.put_object(Bucket=servers.BUCKET, Key=key, Body=bytes(body))
