"""The build backend: maturin, after Cargo has built the command that the wheel also installs.

`TRUNKLINE_WHEEL_PROFILE` selects another Cargo profile than `release`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin

Settings = dict[str, Any] | None

DATA_DIRECTORY = Path("target/wheel-data")
# `trunkline env` and `trunkline exec` find their libraries relative to the command.
DESTINATIONS = {
    "trunkline": "scripts",
    "libtrunkline_fi.so": "data/lib/trunkline",
    "libtrunkline_preload.so": "data/lib/trunkline",
}


def _build_programs(profile: str) -> None:
    command = ["cargo", "build", "--locked", "--profile", profile]
    command += ["--workspace", "--lib", "--bin", "trunkline"]
    command += ["--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    shutil.rmtree(DATA_DIRECTORY, ignore_errors=True)
    for line in output.splitlines():
        for path in map(Path, json.loads(line).get("filenames", [])):
            if path.name in DESTINATIONS:
                output_directory = DATA_DIRECTORY / DESTINATIONS[path.name]
                output_directory.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, output_directory)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    profile = os.environ.get("TRUNKLINE_WHEEL_PROFILE", "release")
    _build_programs(profile)
    settings = {"maturin.build-args": f"--profile {profile}", **(config_settings or {})}
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return str(maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings))
