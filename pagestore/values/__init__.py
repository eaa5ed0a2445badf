"""Turns Python values into drafts of pages (`write`), and stored pages back into values (`read`).

The terms that these modules share:

- A *column* is a list of values that are handled together, such as one attribute of all agents. A *node* (`nodes`) is
  the stored description of one column.
- A *handler* (`handler`) says how the values of one type come apart and go together. Most give a value's *state*:
  another, plainer value that is stored in its place. A *converter* is such a handler that is known by a name.
- An *entry* is an object that is stored once, in a table of its root, because the state holds it in several places. A
  *reference* stands in each of those places, and a *wire* is the number of the entry that a reference leads to.
- A *blank* is an object that has been created empty, so that a cycle can lead to it before it is filled.
- A *host* is the array in whose memory other arrays of the state lie. Those are stored as its views.
"""
