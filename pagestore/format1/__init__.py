"""The code that exists only so that values which format 1 stored keep loading. Nothing here writes.

It is a layer above `values` and plugs into that package's tables. The old nodes are declared with all others, in
`values.nodes`, since one schema decodes every page.
"""
