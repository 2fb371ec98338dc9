"""`tilewright info`: what this installation can run on."""

from tilewright.runtime.machines import describe


def info() -> None:
    """Show the devices and versions found."""
    rows = describe()
    width = max(len(label) for label, _ in rows)
    for label, value in rows:
        print(f"{label:<{width}}  {value}")
