"""What a notebook shows for a handle."""

from html.parser import HTMLParser

import numpy as np

NASTY = "<script>alert(1)</script>"


def shown(handle):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(handle._repr_html_())
    assert "script" not in tags
    return " | ".join(texts)


def test_handles_show_what_they_hold_and_keep_text_as_text(local_store):
    run = local_store.run(NASTY)
    assert "0 checkpoints" in shown(run)
    run.resume(dict, params={"dt": NASTY})
    checkpoint = run.save({"u": np.zeros((400, 400)), NASTY: [NASTY]}, 7, time=1.5, meta={"note": NASTY})
    run.fork("what-if")
    assert f"what-if | 7 | 1.5 | 2 | 0 | {NASTY}@7" in shown(local_store)
    assert all(part in shown(run) for part in ("2 checkpoints", f"{{'dt': '{NASTY}'}}", "u: array float64 (400, 400)"))
    assert shown(checkpoint).startswith(f"Checkpoint at step 7 of {NASTY} |")
    assert all(part in shown(checkpoint) for part in ("step 7", "1.5", "u: array float64 (400, 400)", f"['{NASTY}']"))


def test_a_checkpoint_that_is_gone_says_so(local_store):
    run = local_store.run("r")
    first = run.save({"x": 1})
    run.save({"x": 2})
    run.prune(keep_last=1)
    local_store.gc()
    assert "pruned" in shown(first)
