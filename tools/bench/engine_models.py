"""Models whose classes extend an engine's, in a module of their own so that importing the others needs no engine."""

import agentpy
import numpy as np


class Trader(agentpy.Agent):
    def setup(self):
        self.wealth = 1

    def give(self):
        if self.wealth:
            self.wealth -= 1
            self.model.random.choice(self.model.agents).wealth += 1


class Market(agentpy.Model):
    def setup(self):
        self.agents = agentpy.AgentList(self, self.p.agents, Trader)

    def step(self):
        self.agents.random(len(self.agents) // 10).to_list().give()

    def update(self):
        wealth = np.sort(list(self.agents.wealth))
        ranks = np.arange(len(wealth), 0, -1)
        self.record("gini", float(1 + 1 / len(wealth) - 2 * (ranks @ wealth) / (len(wealth) * wealth.sum())))
