"""The location of the state directory, and the environments in which the SDK stays off."""

import os
import re
import sys
from contextlib import suppress

# Not every build system sets CI.
OPT_OUT_VARIABLES = (
    "DO_NOT_TRACK",
    "CI",
    "CONTINUOUS_INTEGRATION",
    "TF_BUILD",  # Azure Pipelines
    "JENKINS_URL",
    "JENKINS_SERVER_COOKIE",
    "HUDSON_URL",
    "TEAMCITY_VERSION",
    "CODEBUILD_BUILD_ID",
    "CODEBUILD_BUILD_ARN",
    "BUILDER_OUTPUT",  # Google Cloud Build
    "bamboo_planKey",
    "bamboo_buildKey",
    "GO_PIPELINE_LABEL",  # GoCD
    "READTHEDOCS",
    # These also set CI, but a build script may unset it.
    "GITHUB_ACTIONS",
    "GITLAB_CI",
    "BUILDKITE",
    "CIRCLECI",
    "TRAVIS",
    "APPVEYOR",
    "BITBUCKET_BUILD_NUMBER",
)
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "ECS_CONTAINER_METADATA_URI_V4", "K_SERVICE")
_SYSTEMD_DIRECTORY = "/run/systemd/system"
_MOUNTINFO_PATH = "/proc/self/mountinfo"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def get_opt_out_reason() -> str | None:
    return next((f"{name} is set" for name in OPT_OUT_VARIABLES if is_set(name)), None)


def is_test_run() -> bool:
    """Return whether this process is, or was started by, pytest or `python -m unittest`."""
    main_spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    is_unittest = getattr(main_spec, "name", None) == "unittest.__main__"
    return is_unittest or is_set("PYTEST_VERSION") or is_set("PYTEST_CURRENT_TEST")


def is_noninteractive() -> bool:
    """Return whether the environment declares that nobody answers prompts."""
    return os.environ.get("TERM") == "dumb" or os.environ.get("DEBIAN_FRONTEND") == "noninteractive"


def is_writable(directory: str) -> bool:
    """Return whether a file could be written in `directory`, without creating the directory."""
    if not os.path.isabs(directory):
        return False
    probe_path = os.path.join(_find_existing_ancestor(directory), f".{os.urandom(8).hex()}")
    try:
        with open(probe_path, "xb", buffering=0) as probe:
            return bool(probe.write(b"\n"))
    except OSError:
        return False
    finally:
        with suppress(OSError):
            os.remove(probe_path)


def _find_existing_ancestor(path: str) -> str:
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def get_state_directory(state_dir: str | os.PathLike[str] | None, name: str) -> str:
    """Return `state_dir` or the default, which is relative only without a home directory."""
    if state_dir is not None:
        directory = os.path.expanduser(state_dir)
        return directory if directory.startswith("~") else os.path.abspath(directory)
    if sys.platform == "win32":
        from .windows import resolve_state_directory

        app_data = os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")
        return resolve_state_directory(app_data, name)
    if sys.platform == "darwin":
        base_directory = os.path.expanduser("~/Library/Application Support")
    else:
        base_directory = os.environ.get("XDG_STATE_HOME", "")
        base_directory = (
            base_directory
            if os.path.isabs(base_directory)
            else os.path.expanduser("~/.local/state")
        )
    return os.path.join(base_directory, "twocoins")


def create_state_directory(directory: str) -> None:
    if not os.path.isabs(directory):
        # A relative path would grant a new budget in every working directory.
        raise OSError("there is no home directory for the state")
    os.makedirs(directory, 0o700, exist_ok=True)


def is_foreign_directory(directory: str) -> bool:
    """Return whether root would create files in another user's home, as under sudo."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return False
    directory = _find_existing_ancestor(directory)
    try:
        owner = os.stat(directory).st_uid
    except OSError:
        return False
    is_in_home = _is_within(directory, os.path.expanduser("~"))
    return owner != 0 and (is_in_home or str(owner) == os.environ.get("SUDO_UID"))


def is_ephemeral_directory(directory: str) -> bool:
    """Return whether this is a container and `directory` is on no volume. False if unknown."""
    is_container = any(map(os.path.exists, _CONTAINER_FILES)) or any(
        map(is_set, _CONTAINER_VARIABLES)
    )
    # A machine installed from a container image has the marker file, but runs systemd.
    if not is_container or os.path.exists(_SYSTEMD_DIRECTORY):
        return False
    try:
        mount_point, filesystem = _find_mount(os.path.realpath(directory))
    except (OSError, ValueError, IndexError):
        return False
    return mount_point == "/" or filesystem == "tmpfs"


def _find_mount(directory: str) -> tuple[str, str]:
    """Return the mount point and the filesystem type of `directory`."""
    filesystems = {}
    with open(_MOUNTINFO_PATH, errors="surrogateescape") as lines:
        for fields in map(str.split, lines):
            mount_point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4])
            if _is_within(directory, mount_point):
                filesystems[mount_point] = fields[fields.index("-") + 1]
    mount_point = max(filesystems, key=len)
    return mount_point, filesystems[mount_point]


def _is_within(path: str, directory: str) -> bool:
    return f"{path}/".startswith(f"{directory.rstrip('/')}/")
