"""Pages in packs and heads under conditional PUT, in one bucket that many hosts share. See docs/s3.md."""
