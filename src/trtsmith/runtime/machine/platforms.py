"""Which kind of machine this is, where that decides how things are installed."""

import os
import platform

JETSON, WSL, WINDOWS = "Jetson", "WSL", "Windows"


def platform_kind() -> str:
    release = platform.release().lower()
    if os.path.exists("/etc/nv_tegra_release") or "tegra" in release:
        return JETSON
    return WSL if "microsoft" in release and platform.system() == "Linux" else platform.system()
