"""Loads the Mesa models that format 1 stored in a layout of their own."""
