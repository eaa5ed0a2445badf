"""A blob store of one's own: a pagestore in a table of SQLite."""

import sqlite3
import tempfile
import uuid
from contextlib import closing

import pagestore
from pagestore.blobs import Listed, Stored, Swap, check_blob_store


class SqliteBlobs:
    """It holds no connection, so threads can share it, and a `Store` on it can be pickled for workers."""

    def __init__(self, path):
        self.location = str(path)
        self._run("CREATE TABLE IF NOT EXISTS blobs (key TEXT PRIMARY KEY, etag TEXT, body BLOB)")

    def get(self, key):
        rows = self._run("SELECT body, etag FROM blobs WHERE key = ?", key)
        return Stored(*rows[0]) if rows else None

    def put_if(self, key, body, etag):
        new = uuid.uuid4().hex
        if etag is None:
            rows = self._run("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?) RETURNING 1", key, new, body)
        else:
            rows = self._run(
                "UPDATE blobs SET etag = ?, body = ? WHERE key = ? AND etag = ? RETURNING 1", new, body, key, etag
            )
        return Swap(new if rows else None)

    def get_range(self, key, offset, length):
        rows = self._run("SELECT substr(body, ?, ?) FROM blobs WHERE key = ?", offset + 1, length, key)
        return rows[0][0] if rows else None

    def put(self, key, body):
        self.put_if(key, body, None)

    def delete(self, keys):
        for key in keys:
            self._run("DELETE FROM blobs WHERE key = ?", key)
        return {}

    def objects(self, start):
        rows = self._run("SELECT key, length(body), etag FROM blobs WHERE key >= ? AND key < ?", start, start + "\x7f")
        return [Listed(*row) for row in rows if "/" not in row[0].removeprefix(start)]

    def _run(self, statement, *values):
        with closing(sqlite3.connect(self.location, timeout=60)) as connection, connection:
            return connection.execute(statement, values).fetchall()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check_blob_store(lambda: SqliteBlobs(f"{folder}/check.db"), listed=20)  # Its listings come in one piece.
        with pagestore.open(SqliteBlobs(f"{folder}/runs.db")) as store:
            store.run("demo").save({"people": 3})
            print(store.run("demo").load())
