"""Records a trader that reads a live feed, replays it, and asks what a crash in the price would have done.

Stop it at any point and run it again: it goes on where it was.
"""

import random

import pagestore
from pagestore.engines import Choice, Driver, find_divergence

feed = random.SystemRandom()  # It stands for anything that cannot be asked twice.


def init():
    return {"cash": 1000.0, "shares": 0}


def step(state, context):
    price = context.input("price", feed.uniform, 90, 110)
    buy = price < 95 and state["cash"] >= price
    context.decide(f"trade {context.step}", {"price": price, "buy": buy})
    if buy:
        state["cash"] -= price
        state["shares"] += 1
        context.emit({"buy": 1, "at": round(price, 2)})
    return state


def send(effect):
    print("order", effect.delivery_id, effect.effect)


driver = Driver(init, step, every_steps=10)

with pagestore.open("trading.pages") as store:
    run = store.run("monday")
    print("recorded:", driver.record(run, until=30, send=send))
    print("replayed:", driver.replay(run))
    crash = driver.scenario(run, "crash", [Choice("price", 1.0, step=3)])
    print("scenario:", crash.load())
    print(find_divergence(run, crash))
