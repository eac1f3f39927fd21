from typing import Annotated

from typer import Exit, Option

from sparkport import options as o


def doctor(
    backend: Annotated[str | None, Option(help="Check this back end, and not this machine.")] = None,
    soc: o.Soc = None,
    json: o.Json = False,
) -> None:
    """Show what this machine or a back end can do, and how to fix what fails."""
    from runtime.doctor import diagnose
    from sparkport.output import show

    result = diagnose(backend, soc)
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items() if version)
    lines = [f"{check.status:<7}{check.name}: {check.detail}" for check in result.checks]
    show(result, [f"{result.platform}: {versions}", *lines], json)
    if not result.ok:
        raise Exit(1)
