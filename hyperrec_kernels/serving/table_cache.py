"""A cached property that is computed again after an in-place write to a table."""

from collections.abc import Callable
from typing import Any

from hyperrec_kernels._core.torch_internals import get_version


def cache_by_version[T](*table_names: str) -> Callable[[Callable[[Any], T]], "_VersionedCache[T]"]:
    """As `functools.cached_property`, for a value derived from the tensors `table_names`."""
    return lambda compute: _VersionedCache(compute, table_names)


class _VersionedCache[T]:
    def __init__(self, compute: Callable[[Any], T], table_names: tuple[str, ...]) -> None:
        self.compute, self.table_names, self.__doc__ = compute, table_names, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        versions = [get_version(getattr(instance, name)) for name in self.table_names]
        entry = vars(instance).get(self.compute.__name__)
        if entry is None or entry[0] != versions:
            entry = vars(instance)[self.compute.__name__] = versions, self.compute(instance)
        return entry[1]

    def __set__(self, instance: Any, value: T) -> None:
        """A data descriptor takes precedence over its entry in the instance's dictionary."""
        raise AttributeError(f"{self.compute.__name__} is read-only")
