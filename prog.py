import sys

import pagestore

with pagestore.open("i.pages") as s:
    r = s.run(sys.argv[1])
    st, n = r.resume(lambda: {"x": 1.0}, params={"dt": 0.1})
    print("resumed", st, n)
    r.save(st, n + 100)
