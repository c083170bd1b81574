"""The channels and priors that files can hold: those that name themselves in `saved_as`."""

# A class from outside bregmi has this before its name, so the two can never clash.
OUTSIDE = "user:"
# By their names in files. A class that is defined again, as in a notebook, replaces the old one.
SAVED_CLASSES: dict[str, type] = {}


def name_in_files(cls: type) -> str | None:
    """The name is not inherited, as a subclass may behave differently."""
    if (name := vars(cls).get("saved_as")) is None:
        return None
    if not isinstance(name, str) or not name:
        raise ValueError(f"saved_as of {cls.__name__} must be a name, not {name!r}")
    return name if cls.__module__.startswith("bregmi.") else OUTSIDE + name


def register(cls: type) -> None:
    if (name := name_in_files(cls)) is not None:
        SAVED_CLASSES[name] = cls
