"""Describes and compares stored values, without their classes."""
