"""Builds HTML as a tree, so that no text can become markup."""

from xml.etree.ElementTree import Element


def tag(name: str, /, *content: Element | str, **attributes: object) -> Element:
    """Text, if there is any, comes before the children."""
    element = Element(name, {key.removesuffix("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend([part for part in content if not isinstance(part, str)])
    return element
