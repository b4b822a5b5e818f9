"""Shows each type in the reference as the source writes it. Inspection alone turns `Data` into a bare `Union`."""

import griffe


class WrittenTypes(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        _copy_types(griffe.load(pkg.name, allow_inspection=False), pkg)


def _copy_types(written: griffe.Object | griffe.Alias, inspected: griffe.Object | griffe.Alias) -> None:
    if isinstance(written, griffe.Function) and isinstance(inspected, griffe.Function):
        inspected.returns = written.returns
        for parameter in inspected.parameters:
            if parameter.name in written.parameters:
                as_written = written.parameters[parameter.name]
                parameter.annotation = as_written.annotation
                if str(parameter.default).startswith("<"):  # an object's address, which tells a reader nothing
                    parameter.default = as_written.default
    for name, member in written.members.items():
        if not member.is_alias and name in inspected.members:
            _copy_types(member, inspected.members[name])
