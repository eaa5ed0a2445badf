"""A SimPy bank that recovers and branches by replay, since its processes cannot be saved.

Run it with the hour to simulate to. Stop it at any point and run it again: it goes on where it was.
"""

import random
import sys

import simpy

import pagestore
from pagestore.engines import Choice, Driver

door = random.SystemRandom()  # It stands for a sensor that counts the people who come in.


class Bank:
    def __init__(self):
        self.env = simpy.Environment()
        self.tellers = simpy.Resource(self.env, capacity=2)
        self.random = random.Random(1)
        self.waits = []
        self.context = None
        self.env.process(self.arrivals())

    def arrivals(self):
        while True:
            for _ in range(self.context.input("arrivals", door.randint, 5, 15)):
                self.env.process(self.customer(delay=self.random.uniform(0, 60)))
            yield self.env.timeout(60)

    def customer(self, delay):
        yield self.env.timeout(delay)
        arrived = self.env.now
        with self.tellers.request() as turn:
            yield turn
            self.waits.append(self.env.now - arrived)
            if self.waits[-1] > 30:
                self.context.emit({"apology": len(self.waits)})
            yield self.env.timeout(self.random.expovariate(1 / 9))


def one_hour(bank, context):
    bank.context = context
    bank.env.run(until=60 * context.step)
    return bank


def observe(bank):
    return {"waits": bank.waits, "queue": len(bank.tellers.queue), "random": bank.random}


driver = Driver(Bank, one_hour, observe=observe, time=lambda bank: bank.env.now, every_steps=4)

if __name__ == "__main__":
    hours = int(sys.argv[1]) if len(sys.argv) > 1 else 24
    with pagestore.open("bank.pages") as store:
        run = store.run("bank")
        driver.record(run, until=hours)
        rush = driver.scenario(run, "rush", [Choice("arrivals", 60, step=3)], until=hours)
        for each in run, rush:
            waits = each.load(path="waits")
            print(f"{each.name}: {len(waits)} customers, and the longest wait was {max(waits):.0f} minutes")
