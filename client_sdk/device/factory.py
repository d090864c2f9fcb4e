"""Creates the device behind each `Client`. Test mode sets `override` to supply its own."""

from ..delivery.upload_worker import load_http_transport
from ..runtime.host_process import HostProcess
from ..typing_shim import Protocol
from .config import DeviceConfig
from .state_machine import Device
from .state_store import StateStore


class DeviceFactory(Protocol):
    """A replacement for the default construction of devices."""

    def create_device(self, config: DeviceConfig) -> Device:
        """Return the device for a new `Client`."""

    def resolve_device(self, device: Device) -> Device:
        """Return the device to use in place of `device`, which may predate this factory."""


override: DeviceFactory | None = None


def create_device(config: DeviceConfig) -> Device:
    if override:
        return override.create_device(config)
    return Device(config, HostProcess(), StateStore(config.path), load_http_transport)
