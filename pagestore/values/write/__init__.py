"""Turns live values into drafts of pages."""
