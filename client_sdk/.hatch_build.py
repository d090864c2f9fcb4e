"""Build hook that lays out the twocoins-sdk wheel. It is not part of the package."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LayoutHook(BuildHookInterface):
    """Installs this directory as `client_sdk`, and the pytest plugin as a top-level module.

    Hatch's `sources` option cannot do this, because its prefix would apply to the plugin too.
    """

    def initialize(self, version, build_data):
        root = Path(self.root)
        paths = [*root.glob("[!.]*/**/*.py"), *root.glob("*.py"), root / "py.typed"]
        for path in paths:
            name = path.relative_to(root).as_posix()
            if name != ".hatch_build.py":
                is_plugin = name == "pytest_twocoins.py"
                build_data["force_include"][str(path)] = name if is_plugin else f"client_sdk/{name}"
