"""The built-in readers. Each module's name is the value of `data.kind` that selects it.

A reader defines `read(source, study)`, which returns a `Dataset` with one row for each input. It
may also define `resolve(sources, data)`, which returns `data` with inferred settings made explicit.
"""

from fedasd.plugins import PluginRole

READER = PluginRole.from_package("data.kind", "read", __name__, __path__)
