"""The state outside a state: the process-wide random generators, and the attributes of the program's own classes.

Each run's handle has a `Keeper`. It watches the generators (`streams`) and the classes (`classes`) from the time that
the run is started or resumed, gives each checkpoint what has changed since (`stored`), and puts that back on resuming.
There is only one process, however many runs it has, so `sharing` keeps their keepers from undoing each other.
"""
