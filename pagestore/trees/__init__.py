"""Cuts drafts of any size into bounded pages, and stores each against the page that it replaces."""
