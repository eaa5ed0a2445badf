"""Converters for well-known types, one module a library, each imported only when it is needed."""
