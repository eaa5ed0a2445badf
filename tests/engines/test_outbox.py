import pytest

import pagestore
from tests.engines.shop import doing


class TestOutbox:
    EMITTING = doing(lambda context: [context.emit("ping"), context.emit("ping")], every_steps=2)

    def ids(self, run):
        return [effect.delivery_id for effect in run.outbox.pending()]

    def test_replay_gives_the_same_ids_and_sends_nothing(self, run):
        sent = []
        state = self.EMITTING.record(run, 3, send=sent.append)
        assert [effect.delivery_id for effect in sent] == [each for pair in state for each in pair]
        assert len({effect.delivery_id for effect in sent}) == 6
        assert self.EMITTING.replay(run) == state
        assert self.ids(run) == []

    def test_live_sends_each_effect(self):
        sent = []
        assert self.EMITTING.live(1, send=sent.append) == [[effect.delivery_id for effect in sent]]

    def test_a_fork_replays_its_parents_ids_and_sends_only_its_own(self, run):
        parent = self.EMITTING.record(run, 4)
        fork = run.fork("fork", 3)
        state = self.EMITTING.record(fork, 4)
        assert self.EMITTING.replay(fork) == state
        assert state[:3] == parent[:3]
        assert self.ids(fork) == state[3]
        assert not set(state[3]) & set(parent[3])

    def test_after_a_rewind_only_the_same_effect_has_the_same_id(self, run):
        first = self.EMITTING.record(run, 3)
        run.rewind(2)
        again = doing(lambda context: [context.emit("ping"), context.emit("pong")]).record(run, 3)
        assert again[2][0] == first[2][0]
        assert again[2][1] != first[2][1]
        assert self.ids(run)[4:] == again[2]

    def test_acknowledgements_are_durable_and_pruning_keeps_the_rest(self, durable_location):
        with pagestore.open(durable_location) as store:
            run = store.run("shop")
            self.EMITTING.record(run, 4)
            ids = self.ids(run)
            run.outbox.acknowledge(ids[0], ids[1], ids[4])
            run.prune(keep_last=1, drop_journal=True)
            store.gc()
        with pagestore.open(durable_location) as store:
            assert self.ids(store.run("shop")) == ids[2:4] + ids[5:]

    def test_a_send_that_fails_is_tried_again_on_the_next_start(self, run):
        with pytest.raises(ZeroDivisionError):
            self.EMITTING.record(run, 1, send=lambda effect: 1 / 0)
        sent = []
        assert self.EMITTING.record(run, 1, send=sent.append) == [[effect.delivery_id for effect in sent]]
