"""Recognise another library's objects by where their classes are defined."""


def comes_from(item: object, *packages: str) -> bool:
    """Whether the item's class, or one that it inherits from, belongs to one of the packages."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(item).__mro__)
