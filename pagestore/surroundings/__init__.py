"""The state outside a state: the process-wide random generators, and the attributes of the program's own classes."""
