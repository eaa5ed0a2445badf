"""A store as immutable packs and a few swapped records, on any blob store: S3, a shared folder or a user's own."""
