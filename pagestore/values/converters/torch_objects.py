"""Handlers for PyTorch's modules and optimizers, which are stored as ordinary objects: by their attributes.

PyTorch's own hooks are passed over. They would need `trust=`, and an optimizer's leave most of its attributes out.
"""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from pagestore.values import hooks, instances
from pagestore.values.converters import expect
from pagestore.values.handler import Handler, RefusedError
from pagestore.values.handlers import add_deriver, omitted_from

Attributes = dict[str, Any]

_REGISTRIES = "_parameters", "_buffers", "_modules"
_UNTOUCHED = vars(torch.nn.Module())
_HOOK_TABLES = [name for name in _UNTOUCHED if name.endswith("_hooks")]
_SCHEDULED = "_is_scheduled"


def _module_state(attributes: Attributes) -> Attributes:
    """Parameters, buffers and submodules become attributes, as they seem to be, and each registry a tuple of names.

    What is still as in a new module, such as its dozen empty tables of hooks, is left out.
    """
    has_hooks = any(map(attributes.get, _HOOK_TABLES))  # Then a hook's handle may refer to the empty tables too.
    own = {name: value for name, value in attributes.items() if has_hooks or not _is_untouched(name, value)}
    own.pop("_compiled_call_impl", None)
    members: Attributes = {}
    for name in _REGISTRIES:
        registry = own.get(name)
        if type(registry) is dict and registry.keys().isdisjoint([*attributes, *members]):
            members |= registry
            own[name] = tuple(registry)
    return members | own


def _is_untouched(name: str, value: Any) -> bool:
    return name in _UNTOUCHED and name != "training" and type(value) is type(_UNTOUCHED[name]) and not value


def _reserve_hook_numbers(state: Attributes) -> None:
    """Hooks are numbered by a counter that starts again in each process, so a new hook would replace a loaded one."""
    tables = [table for name, table in state.items() if name.endswith("_hooks") and isinstance(table, dict)]
    numbers = [number for table in tables for number in table if type(number) is int]
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(number + 1 for number in numbers)])


def _module_attributes(module: Any, state: Attributes) -> Attributes:
    _reserve_hook_numbers(state)
    attributes: Attributes = vars(torch.nn.Module()) | state
    for name in _REGISTRIES:
        if type(members := attributes[name]) is tuple:  # An update may have deleted one.
            attributes[name] = {member: attributes.pop(member) for member in members if member in attributes}
    return attributes


def _optimizer_state(attributes: Attributes) -> Attributes:
    """A scheduler puts a closure in place of `step`, to warn if the two are called in the wrong order."""
    home = getattr(attributes.get("step"), "__globals__", {}).get("__name__")
    if home not in ("torch.optim.lr_scheduler", __name__):
        return dict(attributes)
    return dict((_SCHEDULED, True) if name == "step" else (name, value) for name, value in attributes.items())


def _tracked_step(optimizer: Any) -> Any:
    """What a scheduler puts in place of `step`."""
    reference, method = weakref.ref(optimizer), type(optimizer).step

    @wraps(method)
    def step(*arguments: Any, **keywords: Any) -> Any:
        vars(reference())["_opt_called"] = True
        return method(reference(), *arguments, **keywords)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def _optimizer_attributes(optimizer: Any, state: Attributes) -> Attributes:
    _reserve_hook_numbers(state)
    torch.optim.Optimizer._patch_step_function(optimizer)  # As its constructor does, or no step hook would run.
    return dict(("step", _tracked_step(optimizer)) if name == _SCHEDULED else (name, state[name]) for name in state)


def _refuse_generated(module: Any) -> None:
    reason = f"is a {type(module).__name__}, whose code PyTorch made while running; save its state_dict() instead"
    raise RefusedError(reason, module)


def _derive(
    to_state: Callable[[Attributes], Attributes],
    to_attributes: Callable[[Any, Attributes], Attributes],
    cls: Any,
    name: str | None,
) -> Handler | None:
    """A class with hooks from anywhere else is saved through them."""
    if issubclass(cls, torch.jit.ScriptModule) or cls.__module__ == "torch.nn.utils.parametrize":
        return Handler("reduced", cls.__qualname__, cls, _refuse_generated)
    standard = next(base for base in cls.__mro__ if base.__module__.startswith(("torch.nn.modules", "torch.optim")))
    if name is None or hooks.has_hooks(cls, standard) or instances.built_in_base(cls) is not object:
        return None
    plain, attributes, omit = instances.attribute_handler(cls, name), instances.Attributes(cls), omitted_from(cls)
    return Handler(
        "object",
        name,
        cls,
        lambda value: instances.without(to_state(attributes.of(value)), omit),
        plain.from_state,
        lambda value, state: attributes.set_all([value], [to_attributes(value, expect(state, dict))]),
        passive=True,
    )


add_deriver(torch.nn.Module, partial(_derive, _module_state, _module_attributes))
add_deriver(torch.optim.Optimizer, partial(_derive, _optimizer_state, _optimizer_attributes))
